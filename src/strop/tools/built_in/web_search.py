"""The built-in `web_search`. Each query is paid for once: answers are kept on disk, for all runs."""

import asyncio
import contextlib
import hashlib
import json
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, PositiveInt, model_validator

from strop.durable import cache_folder, write_text
from strop.errors import Outage, RunError
from strop.services.http import ServiceResponse, Url, secret
from strop.settings import LocalPath
from strop.tools.built_in.search import format_passages
from strop.tools.functions import FunctionProvider
from strop.tools.provider import Context, ToolSettings
from strop.tools.result import Observation
from strop.workers.code import UserCode

_FORMAT_VERSION = 1
_BRAVE_MAX_WORDS = 50
_MAX_QUERY_CHARS = 400


@dataclass(frozen=True)
class _Api:
    """How to ask one provider's search API, and where its answer has the results."""

    url: str | None
    """None if the provider is self-hosted."""
    key_header: tuple[str, str] | None
    """The name of the header for the API key, and the text that goes before the key."""
    method: Literal["GET", "POST"]
    query_key: str
    count_key: str | None
    """The parameter for the number of results, if there is one."""
    results_path: tuple[str, ...]
    """The keys that lead from the answer to its list of results."""


_APIS = {
    "serper": _Api(
        url="https://google.serper.dev/search",
        key_header=("X-API-KEY", ""),
        method="POST",
        query_key="q",
        count_key="num",
        results_path=("organic",),
    ),
    "tavily": _Api(
        url="https://api.tavily.com/search",
        key_header=("Authorization", "Bearer "),
        method="POST",
        query_key="query",
        count_key="max_results",
        results_path=("results",),
    ),
    "brave": _Api(
        url="https://api.search.brave.com/res/v1/web/search",
        key_header=("X-Subscription-Token", ""),
        method="GET",
        query_key="q",
        count_key="count",
        results_path=("web", "results"),
    ),
    "searxng": _Api(url=None, key_header=None, method="GET", query_key="q", count_key=None, results_path=("results",)),
}


class WebSearchSettings(ToolSettings):
    """The tool `web_search`: it searches the web through a provider's API, and keeps the answers on disk."""

    provider: Literal["serper", "tavily", "brave", "searxng"]
    """The search API to ask."""
    url: Url | None = None
    """An address in place of the provider's own. SearXNG needs one, such as `http://127.0.0.1:8888/search`."""
    api_key_env: str | None = None
    """The environment variable that holds the API key, in place of `SERPER_API_KEY`, `TAVILY_API_KEY` or
    `BRAVE_API_KEY`. SearXNG takes no key."""
    top_k: PositiveInt = 5
    """How many results a search returns."""
    cache: LocalPath | None = None
    """The folder for answers, in place of `~/.cache/strop/web-search`. They are kept for good and shared by all runs,
    so delete it to ask again."""
    max_concurrent: PositiveInt = 8
    """How many searches may be under way at once, over all episodes."""

    is_service: ClassVar[bool] = True

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        api = _APIS[self.provider]
        if not (self.url or api.url):
            raise ValueError(f"{self.provider} needs a `url`, such as http://127.0.0.1:8888/search")
        if not api.key_header:
            self.refuse("api_key_env")
        self.refuse("in_process", "max_memory_mb")
        return self


class _Result(ServiceResponse):
    title: str = ""
    url: str = Field(validation_alias=AliasChoices("url", "link"))
    text: str | None = Field(default="", validation_alias=AliasChoices("snippet", "content", "description"))


class _Results(ServiceResponse):
    results: list[_Result]


class WebSearch(FunctionProvider):
    """Answers a query from the cache, or else from the provider. The model is shown the docstring of `_search`."""

    def __init__(self, settings: WebSearchSettings, context: Context) -> None:
        self._api = _APIS[settings.provider]
        self._http = context.services.http
        self._top_k = settings.top_k
        self._url = str(settings.url or self._api.url)
        self._headers = {}
        if self._api.key_header:
            header, prefix = self._api.key_header
            self._headers[header] = prefix + secret(settings.api_key_env or f"{settings.provider.upper()}_API_KEY")
        self._cache = Path(settings.cache or cache_folder("web-search")) / f"v{_FORMAT_VERSION}"
        self._locks = weakref.WeakValueDictionary[Path, asyncio.Lock]()
        super().__init__(settings, UserCode("web_search", self._search))

    async def _search(self, query: str) -> str | Observation:
        """Search the web."""
        query = " ".join(query.split())
        if not 0 < len(query) <= _MAX_QUERY_CHARS:
            return Observation(f"Error: a query has 1 to {_MAX_QUERY_CHARS} characters", status="error")
        if self._api is _APIS["brave"] and len(query.split()) > _BRAVE_MAX_WORDS:
            return Observation(f"Error: a query has at most {_BRAVE_MAX_WORDS} words", status="error")
        digest = hashlib.sha256(json.dumps([self._url, self._top_k, query]).encode()).hexdigest()
        path = self._cache / digest[:2] / f"{digest}.json"
        async with self._locks.setdefault(path, asyncio.Lock()):  # a group's episodes often ask the same at once
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):  # not cached, or damaged
                return format_passages(json.loads(path.read_bytes())["results"])
            results = await self._ask(query)
            if results:  # an engine that is in trouble may answer with none
                with contextlib.suppress(RunError):
                    await asyncio.to_thread(write_text, path, json.dumps({"query": query, "results": results}))
        return format_passages(results)

    async def _ask(self, query: str) -> list[str]:
        """Return the provider's results as passages, each with its title on the first line."""
        api = self._api
        parameters: dict[str, Any] = {api.query_key: query}
        if api.count_key:
            parameters[api.count_key] = self._top_k
        else:
            parameters["format"] = "json"  # SearXNG would answer in HTML
        answer = await self._http.ask(
            self._url,
            parameters if api.method == "POST" else None,
            query=parameters if api.method == "GET" else None,
            timeout_s=self.settings.timeout_s,
            headers=self._headers,
            is_provider=True,
        )
        passages = []
        for result in self._results_in(answer)[: self._top_k]:
            title = " ".join(result.title.split())
            passages.append(f'"{title}"\n{result.text or ""} ({result.url})')
        return passages

    def _results_in(self, answer: Any) -> list[_Result]:
        """Find the results in an answer. One that has no such list raises an Outage."""
        if isinstance(answer, dict):
            if answer.get("unresponsive_engines") and not answer.get("results"):
                raise Outage(f"{self._url} has engines that do not answer: {answer['unresponsive_engines']}")
            if self._api is _APIS["brave"] and answer.get("type") == "search":
                answer = {"web": {"results": []}} | answer  # Brave leaves out what is empty
        for key in self._api.results_path:
            if isinstance(answer, dict):
                answer = answer.get(key, answer)
        return _Results.of(self._url, {"results": answer}).results
