"""Writes the assistant's turns with an OpenAI-compatible API, for evaluation.

Such an API shows no tokens. For rewards and metrics to count, its text is encoded with the recipe's tokenizer.
"""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import AsyncIterator
from typing import Any

import pydantic

from strop.agents.rules import Rules
from strop.agents.settings import EndpointSettings
from strop.apis.exchange import Answer, ContextFull, Json, Question
from strop.chat import reasoning
from strop.chat.calls import from_api
from strop.chat.chat import Chat, as_openai
from strop.chat.reasoning import Split
from strop.episodes.episode import Author, Episode, Message, Segment
from strop.episodes.messages import text_of
from strop.errors import Outage, RunError
from strop.services import http
from strop.services.http import Http, Refused, bearer, route

_TOO_LONG = re.compile(r"context[ _](length|window|size)|too long", re.I)


class _Function(http.Answer):
    name: str
    arguments: str | Json = ""


class _Call(http.Answer):
    id: str = ""
    function: _Function


class _Message(http.Answer):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(http.Answer):
    message: _Message
    finish_reason: str | None = None


class _Completion(http.Answer):
    choices: list[_Choice] = pydantic.Field(min_length=1)


class Endpoint:
    """It takes the place of a sampler."""

    def __init__(self, settings: EndpointSettings) -> None:
        self._settings, self._http, self._slots = settings, Http(), asyncio.Semaphore(settings.max_concurrent)
        self._url, self._headers = route(settings.url, "/chat/completions"), bearer(settings.api_key_env)

    async def aclose(self) -> None:
        await self._http.aclose()

    @contextlib.asynccontextmanager
    async def writer(self, episode: Episode, chat: Chat) -> AsyncIterator["_EndpointWriter"]:
        """The limit is on episodes, so that those which have begun also finish, and are kept."""
        async with self._slots:
            yield _EndpointWriter(self, episode, chat)

    async def complete(self, body: Json, rules: Rules) -> _Choice:
        settings = self._settings
        whole = {"model": settings.model} | body | settings.options
        body = {key: value for key, value in whole.items() if value is not None}
        try:
            answer = await self._http.ask(self._url, body, timeout_s=settings.timeout_s, headers=self._headers)
        except Refused as refusal:
            if refusal.status == 400 and _TOO_LONG.search(refusal.text):
                raise ContextFull(rules.max_context_tokens) from None
            if refusal.status in (400, 401, 403, 404, 405, 422):
                raise RunError(f"eval.endpoint: {refusal}") from None
            raise
        if (choice := _Completion.of(self._url, answer).choices[0]).finish_reason in (
            "error",
            "abort",
            "content_filter",
        ):
            raise Outage(f"{self._url} ended a turn with the reason {choice.finish_reason}")
        return choice


class _EndpointWriter:
    def __init__(self, endpoint: Endpoint, episode: Episode, chat: Chat) -> None:
        self._endpoint, self._episode, self._chat = endpoint, episode, chat
        self._history: list[Message] = []

    async def write(self, question: Question, rules: Rules, label: str) -> Answer:
        chat, params, started = self._chat, rules.params, time.monotonic()
        if (context := self.tokens(question)) >= rules.max_context_tokens:
            raise ContextFull(rules.max_context_tokens)
        messages, tools = chat.for_an_api(question.messages, question.tools)
        body: Json = {
            "messages": messages,
            "tools": tools or None,
            "tool_choice": "none" if tools and question.calls == "none" else None,
            "parallel_tool_calls": False if tools and question.calls == "one" else None,
            "max_tokens": min(params.max_tokens, question.max_tokens or params.max_tokens),
            "temperature": params.temperature,
            "top_p": params.top_p if params.top_p < 1 else None,
            "top_k": params.top_k or None,
            "stop": list(question.stop) or None,
        }
        choice = await self._endpoint.complete(body, rules)
        got, inline_tools = choice.message, [] if tools or question.calls == "none" else question.tools
        text = (got.content or "").encode(errors="replace").decode()
        # Some templates open the reasoning in the prompt, and some servers leave its end in the text.
        split = chat.split(text, reasoning.CLOSE in text.partition(reasoning.OPEN)[0], inline_tools)
        # The API was not told to stop after an inline call, since it would leave the call's end out.
        said, stops = split.said, [each for each in chat.stop_strings(inline_tools) if each in split.said]
        said = said[: min((said.find(each) + len(each) for each in stops), default=None)]
        is_cut = choice.finish_reason == "length" and not stops
        thought = got.reasoning_content or got.reasoning or split.reasoning
        message = chat.message(Split(thought, said), [] if is_cut else inline_tools, label)
        if got.tool_calls and not is_cut:
            parsed = [from_api(each.function.name, each.function.arguments) for each in got.tool_calls]
            ids = [each.id or f"call_{label}_{index}" for index, each in enumerate(got.tool_calls)]
            message["tool_calls"], said = list(map(as_openai, parsed, ids)), said + "".join(c.text for c in parsed)
        whole = reasoning.inline(thought, said) if thought else said
        sampled = self._record(question.messages, message, whole, time.monotonic() - started)
        return Answer(message, said, context, sampled, "max_tokens" if is_cut else None)

    def tokens(self, question: Question) -> int:
        return len(self._chat.codec.encode(json.dumps(question.tools) + _text(question.messages)))

    def _record(self, messages: list[Message], message: Message, text: str, seconds: float) -> int:
        known = len(self._history) if messages[: len(self._history)] == self._history else 0
        author: Author = "prompt" if not known else "tool" if messages[-1]["role"] == "tool" else "user"
        leaf = self._add(len(self._episode.segments) - 1 if known else None, author, _text(messages[known:]))
        turn = self._add(leaf, "demonstration", text, seconds=seconds)
        self._history = [*messages, message]
        return len(self._episode.segments[turn].ids)

    def _add(self, parent: int | None, author: Author, text: str, **more: Any) -> int:
        return self._episode.append(Segment(parent, author, tuple(self._chat.codec.encode(text or " ")), text, **more))


def _text(messages: list[Message]) -> str:
    return "".join(f"{text_of(message)}\n" for message in messages)
