"""Runs an app: on loopback, or else only for callers that have its token."""

import asyncio
import base64
import contextlib
import hmac
import ipaddress
import logging
import os
import re
import resource
import socket
from collections.abc import AsyncIterator

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from strop.errors import InputError

TOKEN_VARIABLE = "STROP_TOKEN"
_MAX_BODY_BYTES = 128 * 2**20


def _is_loopback(host: str | None) -> bool:
    try:
        return ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return host == "localhost"


def key_in(headers: Headers) -> str:
    """As OpenAI's clients send it, or Anthropic's, or a browser, for which it is the password."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(key).decode().partition(":")[2]
    return headers.get("x-api-key") or key.strip()


class _Guard:
    def __init__(self, app: ASGIApp, listener: "Listener") -> None:
        self._app, self._listener = app, listener

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        if not (refusal := self._listener.refusal(headers) or _size_refusal(headers)):
            return await self._app(scope, receive, send)
        asks = {"WWW-Authenticate": 'Basic realm="strop"'} if refusal[0] == 401 else None
        await JSONResponse({"detail": refusal[1]}, refusal[0], asks)(scope, receive, send)


def _size_refusal(headers: Headers) -> tuple[int, str] | None:
    if "transfer-encoding" in headers:
        return 411, "a request needs a Content-Length"
    if int(headers.get("content-length", 0)) > _MAX_BODY_BYTES:
        return 413, f"a request may have {_MAX_BODY_BYTES // 2**20} MB"
    return None


class _Server(uvicorn.Server):
    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        """The command handles them, since it has more than this to close."""
        return contextlib.nullcontext()


class Listener:
    """It takes its port at once, so that a clash shows before anything slow is loaded."""

    def __init__(self, host: str, port: int) -> None:
        self._token = os.environ.get(TOKEN_VARIABLE, "").strip()
        if not (self._token or _is_loopback(host)):
            raise InputError(f"Serving on {host} lets other machines in. Set {TOKEN_VARIABLE} to a secret for them.")
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=4096)
        except (OSError, OverflowError) as error:
            raise InputError(f"Cannot listen on {host}, port {port}: {error}") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self._socket.getsockname()[1]}"

    def close(self) -> None:
        self._socket.close()

    def refusal(self, headers: Headers) -> tuple[int, str] | None:
        host = headers.get("host", "")
        if (
            headers.get("origin", own := f"http://{host}") != own
            and "basic" in headers.get("authorization", "").lower()
        ):
            return 403, "a password is only for this server's own pages"  # a browser sends it along for any page
        if self._token:
            if not hmac.compare_digest(key_in(headers).encode(), self._token.encode()):
                return 401, "this server needs its token, as `Authorization: Bearer TOKEN`"
        elif headers.get("origin", own) != own or not _is_loopback(re.sub(r":\d+$", "", host).strip("[]")):
            return 403, f"a web page, or a proxy, can use this server only if it has a {TOKEN_VARIABLE}"
        return None

    @contextlib.asynccontextmanager
    async def serving(self, app: ASGIApp, guarded: bool = True) -> AsyncIterator[None]:
        """An app that is not `guarded` checks its callers, and the size of their requests, by itself."""
        with contextlib.suppress(ValueError, OSError):  # the usual 1,024 files are fewer than the episodes
            resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
        config = uvicorn.Config(
            _Guard(app, self) if guarded else app,
            interface="asgi3",
            lifespan="off",
            ws="none",
            log_level="warning",
            backlog=4096,
            timeout_keep_alive=60,
            timeout_graceful_shutdown=1,
        )
        task = asyncio.create_task((server := _Server(config)).serve([self._socket]))
        try:
            yield
        finally:
            logging.getLogger("uvicorn.error").disabled = True  # it has a traceback for each request that is cut off
            server.should_exit = True
            await task
