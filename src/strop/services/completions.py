"""A client for a model behind an OpenAI-compatible API, for LLM judges and simulated users."""

import logging
import re
from collections.abc import Sequence
from typing import Any

from pydantic import Field, NonNegativeFloat, PositiveInt

from strop.episodes.episode import Message
from strop.errors import Outage
from strop.services.http import HttpClient, HttpStatusError, ServiceResponse, Url, bearer, route
from strop.settings import Settings

log = logging.getLogger(__name__)

_UNSUPPORTED = re.compile(r"Unsupported (?:parameter|value): '(max_tokens|temperature)'")


class ApiSettings(Settings):
    """The keys that say how to reach a model behind an OpenAI-compatible API, and how it samples."""

    url: Url
    """The address of the OpenAI-compatible API, such as `http://127.0.0.1:8000/v1`."""
    model: str
    """The name by which the server knows the model."""
    api_key_env: str | None = None
    """The environment variable that holds the API key. The key itself is never written in a recipe, which is stored
    with the run."""
    temperature: NonNegativeFloat = 0.0
    """The temperature at which the model samples its reply."""
    max_tokens: PositiveInt = 1024
    """The most tokens that the model may write in one reply. A reply that is cut short is an outage."""


class _Message(ServiceResponse):
    content: str | None = None


class _Choice(ServiceResponse):
    message: _Message
    finish_reason: str | None = None


class _Completion(ServiceResponse):
    choices: list[_Choice] = Field(min_length=1)


class ChatApi:
    """A server's `/chat/completions`. It adapts to OpenAI's reasoning models, which refuse some usual options."""

    def __init__(self, url: str, api_key_env: str | None, http: HttpClient, timeout_s: float) -> None:
        self.url = route(url, "/chat/completions")
        self._headers = bearer(api_key_env)
        self._http = http
        self._timeout_s = timeout_s
        self._refused: set[str] = set()

    async def post(self, body: dict[str, Any]) -> Any:
        """Return the answer to a request, or raise an Outage."""
        while True:
            sent = {key: value for key, value in body.items() if key not in self._refused}
            if "max_tokens" in body.keys() & self._refused:
                sent.setdefault("max_completion_tokens", body["max_tokens"])
            try:
                return await self._http.ask(
                    self.url, sent, timeout_s=self._timeout_s, headers=self._headers, is_provider=True
                )
            except HttpStatusError as refusal:
                option = _UNSUPPORTED.search(refusal.text)
                if not (refusal.status == 400 and option and option[1] in sent):
                    raise
                self._refused.add(option[1])
                if option[1] == "temperature":
                    log.warning("%s takes no `temperature`, so its model samples at its own.", self.url)


class RemoteModel:
    """A model that is asked through a server's `/chat/completions`."""

    def __init__(self, settings: ApiSettings, http: HttpClient, timeout_s: float) -> None:
        self._api = ChatApi(settings.url, settings.api_key_env, http, timeout_s)
        self._url = self._api.url
        self._options = settings.model_dump(include={"model", "temperature", "max_tokens"})

    async def reply(self, messages: Sequence[Message]) -> str:
        """Return the model's reply to the messages, without any `<think>` block."""
        body = {"messages": list(messages), **self._options}
        answer = await self._api.post(body)
        choice = _Completion.of(self._url, answer).choices[0]
        if choice.finish_reason == "length":
            raise Outage(f"{self._url} was cut short by `max_tokens`")
        text = choice.message.content or ""
        return text.rpartition("</think>")[2].partition("<think>")[0].strip()
