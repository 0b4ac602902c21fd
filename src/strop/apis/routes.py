"""The HTTP layer: it carries a request in any of the APIs to a `Service`, and the result or the error back."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Collection, Iterable
from typing import Protocol, TypeVar

import pydantic_core
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from strop.apis.body import Event, RequestBody, ResponseStore
from strop.apis.chat_completions import ChatCompletions
from strop.apis.exchange import ApiError, Json, TurnRequest, TurnResult
from strop.apis.messages import Messages
from strop.apis.responses import Responses
from strop.errors import InputError, shorten

T = TypeVar("T")
StreamCallback = Callable[[str, str], Awaitable[None]]
"""Streams a piece of a turn to the client. It takes the field, `content` or `reasoning_content`, and the new text."""

_APIS: dict[str, type[RequestBody]] = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": Messages,
}
_COUNTING: dict[str, type[RequestBody]] = {"messages/count_tokens": Messages, "responses/input_tokens": Responses}
_MAX_BODY_BYTES = 16 * 2**20
_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Service(Protocol):
    """What generates the turns behind a base URL: one episode of the gateway, or the agent of `strop serve`."""

    name: str
    """The name under which `/models` lists its model."""
    ignored: Collection[str]
    """The options that are dropped from requests unread."""

    @property
    def memory(self) -> ResponseStore:
        """The conversations that a later request may continue by their id."""
        ...

    async def answer(self, request: TurnRequest, show: StreamCallback | None, /) -> TurnResult:
        """Generate a turn, or raise a `ApiError`. `show` is given if the client streams, and need not be used."""
        ...

    def count_tokens(self, request: TurnRequest, /) -> int:
        """Return the length of the context in which it would answer."""
        ...

    def refused(self, refusal: ApiError) -> None:
        """Take note that a request for a turn was refused."""
        ...


class HttpExchange:
    """One HTTP request and its response, over ASGI. The work on it is cancelled if its client disconnects."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.request = Request(scope, receive)
        self._send = send
        self.path: str = scope["path"].rstrip("/")
        self._api = next((api for route, api in _APIS.items() if self.path.endswith(f"/{route}")), None)
        self._is_streaming = False

    async def handle(self, work: Callable[["HttpExchange"], Awaitable[None]]) -> None:
        """Run `work`, which sends the response. If it raises a `ApiError`, send that as the client's API would."""
        try:
            await work(self)
        except ClientDisconnect:
            pass
        except ApiError as refusal:
            is_anthropic = self._api is Messages or "anthropic-version" in self.request.headers
            error = (Messages if is_anthropic else RequestBody).error(refusal)
            if self._is_streaming:
                await self._stream([(None, error)], is_last=True)
            else:
                await self.send(error, refusal.status)

    async def serve_api(self, service: Service, route: str) -> None:
        """Serve a request to one of the APIs, or for the list of models. `route` is the path from the base URL on."""
        # Anthropic's clients add a `/v1` to the base URL, and OpenAI's do not.
        route = route.removeprefix("/v1").removeprefix("/v1")[1:]
        if route == "models" and self.request.method == "GET":
            model = {"id": service.name, "object": "model", "created": 0, "owned_by": "strop"}
            await self.send({"object": "list", "data": [model]})
            return
        if route in _COUNTING:
            request = _COUNTING[route].read(await self.json(), service.ignored).turn_request(service.memory)
            try:
                await self.send({"input_tokens": service.count_tokens(request)})
            except InputError as error:
                raise ApiError(400, str(error)) from None
            return
        if route not in _APIS:
            raise ApiError(404, f"There is no route {shorten(route, 60)!r}. Known: {', '.join(_APIS)}, models.")

        async def show(field: str, text: str) -> None:
            if event := body.partial_event(field, text):
                await self._stream([event], is_last=False)

        try:
            body = _APIS[route].read(await self.json(), service.ignored)
            request = body.turn_request(service.memory)
            result = await self.while_connected(service.answer(request, show if body.stream else None))
        except ApiError as refusal:
            service.refused(refusal)
            raise
        if body.stream:
            await self._stream(body.events(result), is_last=True)
        else:
            await self.send(body.response(result))

    async def json(self) -> Json:
        """Read the body of a POST, which must be a JSON object of a limited size. An empty body counts as `{}`."""
        if self.request.method != "POST":
            raise ApiError(405, "This route takes a POST.")
        too_large = ApiError(413, f"A request may have {_MAX_BODY_BYTES // 2**20} MB.")
        if int(self.request.headers.get("content-length", 0)) > _MAX_BODY_BYTES:
            raise too_large
        data = bytearray()
        async for chunk in self.request.stream():
            data += chunk
            if len(data) > _MAX_BODY_BYTES:
                raise too_large
        try:
            value = pydantic_core.from_json(data or b"{}", allow_inf_nan=False)
        except ValueError as error:
            raise ApiError(400, f"The body is not valid JSON: {error}.") from None
        if not isinstance(value, dict):
            raise ApiError(400, "The body must be a JSON object.")
        return value

    async def while_connected(self, work: Awaitable[T]) -> T:
        """Await `work`, but cancel it if the client disconnects.

        The body must have been read, so that the end of the connection is all that can still arrive.
        """
        task = asyncio.ensure_future(work)
        disconnect = asyncio.ensure_future(self.request.receive())
        try:
            await asyncio.wait([task, disconnect], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise ClientDisconnect
            return task.result()
        finally:
            task.cancel()
            disconnect.cancel()

    async def send(self, value: Json, status: int = 200) -> None:
        """Send a JSON response."""
        data = pydantic_core.to_json(value, inf_nan_mode="null")
        response = Response(data, status, media_type="application/json")
        await response(self.request.scope, self.request.receive, self._send)

    async def _stream(self, events: Iterable[Event], is_last: bool) -> None:
        if not self._is_streaming:
            self._is_streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        text = "".join(map(_event_text, events))
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})


def _event_text(event: Event) -> str:
    name, data = event
    text = f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
    return f"event: {name}\n{text}" if name else text
