"""The built-in `search`: it retrieves passages from a local corpus, or from a Search-R1 retrieval server."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from pydantic import Field, PositiveInt, model_validator

from strop.data.sources import SourceSettings
from strop.durable import cache_folder
from strop.errors import Outage
from strop.services.http import HttpClient, ServiceResponse, Url, bearer, route
from strop.settings import LocalPath, PathOrHubId
from strop.tools.functions import FunctionProvider
from strop.tools.provider import Context, ToolSettings
from strop.workers.code import UserCode
from strop.workers.host import Job

if TYPE_CHECKING:
    from strop.services.retrieval.index import Index

Hits = list[tuple[dict[str, Any], float]]
"""Passages with their scores, best first."""


class SearchSettings(ToolSettings):
    """The tool `search`: it finds passages, and shows them as Search-R1 does: `Doc 1(Title: "Oslo") Oslo is ...`."""

    corpus: SourceSettings | None = None
    """The passages, as any data source. A row has `text` and perhaps `title`, or Search-R1's `contents`."""
    embedding: PathOrHubId | None = None
    """A sentence-transformers model for exact dense search, which needs the extra `dense` and scans every embedding on
    the CPU. Without one the search is BM25, which drops English stop words and does not stem."""
    index: LocalPath | None = None
    """The folder in which indexes are kept, in place of `~/.cache/strop/indexes`. Each is made once for a corpus and a
    method, and may be deleted."""
    url: Url | None = None
    """A server with Search-R1's `/retrieve`, in place of `corpus`. For dense search in millions of passages, use one
    that has an approximate index."""
    api_key_env: str | None = None
    """The environment variable that holds the bearer token for `url`."""
    top_k: PositiveInt = 3
    """How many passages a search returns."""

    is_service: ClassVar[bool] = True

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        if bool(self.corpus) == bool(self.url):
            raise ValueError("search needs either a `corpus`, or the `url` of a retriever")
        if self.url:
            self.refuse("embedding", "index", "in_process", "max_memory_mb")
        else:
            self.refuse("api_key_env")
        return self


def format_passages(contents: Sequence[str]) -> str:
    """Return passages as a numbered list in Search-R1's format. The first line of each passage is its title."""
    lines = []
    for number, passage in enumerate(contents, 1):
        title, _, text = passage.partition("\n")
        lines.append(f"Doc {number}(Title: {title}) {text}")
    return "\n".join(lines).strip() or "No results."


class _LocalRetriever:
    """Searches an index on disk, in a worker. The model is shown the docstring of `__call__`."""

    def __init__(self, folder: Path, top_k: int) -> None:
        self._folder = folder
        self._top_k = top_k

    def __call__(self, query: str) -> str:
        """Search for passages."""
        return format_passages([passage["contents"] for passage, _ in self.hits(query, self._top_k)])

    def hits(self, query: str, top_k: int) -> Hits:
        return self._index.hits(query, top_k)

    @cached_property
    def _index(self) -> "Index":
        from strop.services.retrieval.index import Index

        return Index(self._folder)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Load the index as a worker unpickles this, so that loading does not count against a call's time limit."""
        vars(self).update(state)
        self.hits("warm", 1)


class _Passage(ServiceResponse, extra="allow"):
    contents: str


class _Hit(ServiceResponse):
    document: _Passage
    score: float


class _Retrieved(ServiceResponse):
    result: list[list[_Hit]] = Field(min_length=1, max_length=1)


class _RemoteRetriever:
    """Asks a server's `/retrieve`. The model is shown the docstring of `__call__`."""

    def __init__(self, url: str, settings: SearchSettings, http: HttpClient) -> None:
        self._url = route(url, "/retrieve")
        self._headers = bearer(settings.api_key_env)
        self._settings = settings
        self._http = http

    async def __call__(self, query: str) -> str:
        """Search for passages."""
        hits = await self.hits(query, self._settings.top_k) if query.strip() else []
        return format_passages([passage["contents"] for passage, _ in hits])

    async def hits(self, query: str, top_k: int) -> Hits:
        body = {"queries": [query], "topk": top_k, "return_scores": True}  # Search-R1's server fails without scores
        answer = await self._http.ask(self._url, body, timeout_s=self._settings.timeout_s, headers=self._headers)
        return [(hit.document.model_dump(), hit.score) for hit in _Retrieved.of(self._url, answer).result[0]]


class Search(FunctionProvider):
    """Offers a retriever as a tool. For a local corpus it builds the index as it is made, unless there is one."""

    def __init__(self, settings: SearchSettings, context: Context) -> None:
        self.top_k = settings.top_k
        retriever: _LocalRetriever | _RemoteRetriever
        if settings.corpus:
            from strop.services.retrieval.index import build

            indexes = Path(settings.index or cache_folder("indexes"))
            retriever = _LocalRetriever(build(settings.corpus, settings.embedding, indexes), settings.top_k)
        else:
            retriever = _RemoteRetriever(str(settings.url), settings, context.services.http)
        super().__init__(settings, UserCode("search", retriever))

    async def hits(self, query: str, top_k: int) -> Hits:
        """Return the passages themselves and their scores, as the tool server's `/retrieve` needs them."""
        outcome = await self.pool.call(Job(None, (query, top_k), attrgetter("hits"), list))
        if outcome.status != "ok":
            raise Outage(outcome.cause)
        return list(outcome.value)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with super().running():
            await self.check_health()
            yield

    async def check_health(self) -> None:
        await self.hits("health", 1)
