"""Carries a request from any of the APIs to a service, and its answer or its refusal back."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Protocol, TypeVar

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from strop.apis.body import Body, Event, Memory
from strop.apis.chat_completions import ChatCompletions
from strop.apis.exchange import Answer, Json, Question, Refusal
from strop.apis.messages import Messages
from strop.apis.responses import Responses
from strop.errors import shorten

T = TypeVar("T")
Show = Callable[[str, str], Awaitable[None]]
"""Takes `content` or `reasoning_content`, and more of its text."""

_APIS: dict[str, type[Body]] = {"chat/completions": ChatCompletions, "responses": Responses, "messages": Messages}
_MAX_BODY_BYTES = 16 * 2**20
_STREAM = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Service(Protocol):
    name: str
    """Of its model."""
    ignored: Collection[str]
    """Options that are dropped unread."""

    @property
    def memory(self) -> Memory: ...

    async def answer(self, question: Question, show: Show | None) -> Answer:
        """`show` is there if the client streams."""
        ...

    def refused(self, refusal: Refusal) -> None: ...


class Exchange:
    """One request. Whatever works on it is cancelled when its client goes."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request, self._send = Request(scope, receive), send
        self.path: str = scope["path"].rstrip("/")
        self._api = next((api for route, api in _APIS.items() if self.path.endswith(f"/{route}")), None)
        self._is_streaming = False

    async def handle(self, work: Callable[["Exchange"], Awaitable[None]]) -> None:
        try:
            await work(self)
        except ClientDisconnect:
            pass
        except Refusal as refusal:
            is_anthropic = self._api is Messages or "anthropic-version" in self.request.headers
            error = (Messages if is_anthropic else Body).error(refusal)
            if self._is_streaming:
                await self._stream([(None, error)], is_last=True)
            else:
                await self.send(error, refusal.status)

    async def converse(self, service: Service, route: str) -> None:
        """`route` is the path from the base URL on. Anthropic's clients add a `/v1` to it, and OpenAI's do not."""
        route = route.removeprefix("/v1").removeprefix("/v1")[1:]
        if route == "models" and self.request.method == "GET":
            model = {"id": service.name, "object": "model", "created": 0, "owned_by": "strop"}
            return await self.send({"object": "list", "data": [model]})
        if route not in _APIS:
            raise Refusal(404, f"There is no route {shorten(route, 60)!r}. Known: {', '.join(_APIS)}, models.")

        async def show(field: str, text: str) -> None:
            if event := body.partial(field, text):
                await self._stream([event], is_last=False)

        try:
            body = _APIS[route].read(await self.json(), service.ignored)
            question = body.question(service.memory)
            answer = await self.while_connected(service.answer(question, show if body.stream else None))
        except Refusal as refusal:
            service.refused(refusal)
            raise
        await (self._stream(body.events(answer), is_last=True) if body.stream else self.send(body.reply(answer)))

    async def json(self) -> Json:
        if self.request.method != "POST":
            raise Refusal(405, "This route takes a POST.")
        data, too_large = bytearray(), Refusal(413, f"A request may have {_MAX_BODY_BYTES // 2**20} MB.")
        if int(self.request.headers.get("content-length", 0)) > _MAX_BODY_BYTES:
            raise too_large
        async for chunk in self.request.stream():
            data += chunk
            if len(data) > _MAX_BODY_BYTES:
                raise too_large
        try:
            value = pydantic_core.from_json(data or b"{}", allow_inf_nan=False)
        except ValueError as error:
            raise Refusal(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(value, dict):
            raise Refusal(400, "The body must be a JSON object.")
        return value

    async def while_connected(self, work: Awaitable[T]) -> T:
        """Only once the body has been read: all that can then arrive is the end of the connection."""
        task, gone = asyncio.ensure_future(work), asyncio.ensure_future(self.request.receive())
        try:
            await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise ClientDisconnect
            return task.result()
        finally:
            task.cancel()
            gone.cancel()

    async def send(self, value: Json, status: int = 200) -> None:
        data = pydantic_core.to_json(value, inf_nan_mode="null")
        await Response(data, status, media_type="application/json")(
            self.request.scope, self.request.receive, self._send
        )

    async def _stream(self, events: Iterable[Event], is_last: bool) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM})
        text = "".join(
            f"event: {name}\n" * bool(name) + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
            for name, data in events
        )
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})
