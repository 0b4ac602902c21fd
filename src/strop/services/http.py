"""JSON over HTTP. A service that is down, stalls or talks nonsense is an outage, never an answer."""

import asyncio
import contextlib
import json
import logging
import os
import random
import time
import urllib.request
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Self
from urllib.parse import urlsplit

import pydantic

from strop.errors import InputError, Outage, shorten

if TYPE_CHECKING:
    import aiohttp

log = logging.getLogger(__name__)

_ATTEMPTS = 3
_PATIENCE_S = 3600.0
"""For how long a service may keep saying that it is busy."""
_MAX_BYTES = 64 * 2**20


def _checked(url: str) -> str:
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise ValueError(f"{url!r} is not a URL such as http://127.0.0.1:8000")
    if parts.password:
        raise ValueError("a password in a URL would be stored with the run. Use `api_key_env`")
    return url.rstrip("/")


Url = Annotated[str, pydantic.AfterValidator(_checked)]


def route(url: str, path: str) -> str:
    """People give a server's address with or without its route."""
    return url.removesuffix(path) + path


def secret(variable: str) -> str:
    """Recipes name a variable and not the key, since they are stored with the run."""
    if not (value := os.environ.get(variable, "").strip()):
        raise InputError(f"the environment variable {variable}, which should hold an API key, is not set")
    return value


def bearer(variable: str | None) -> dict[str, str]:
    return {"Authorization": f"Bearer {secret(variable)}"} if variable else {}


class Refused(Outage):
    """The service answered, with an error."""

    def __init__(self, url: str, status: int, text: str) -> None:
        super().__init__(f"{url} answered {status}: {shorten(text)}")
        self.status, self.text = status, text


class Http:
    def __init__(self) -> None:
        self._session: aiohttp.ClientSession | None = None

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session:
            await session.close()

    async def ask(
        self,
        url: str,
        body: Any = None,
        *,
        timeout_s: float,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str | int] | None = None,
        repeatable: bool = True,
        method: str | None = None,
        is_json: bool = True,
        slot: Callable[[], contextlib.AbstractAsyncContextManager[None]] = contextlib.nullcontext,
    ) -> Any:
        """A POST, or without `body` a GET. What is not `repeatable` is sent again only if it cannot have run.

        `slot` is held for each try, and not while the service says that it is busy.
        """
        import aiohttp

        # A connection that was kept may just have been closed, which would look like a request that was lost.
        headers = {**(headers or {}), **({} if repeatable else {"Connection": "close"})}
        failures, started, method = 0, time.monotonic(), method or ("GET" if body is None else "POST")
        while True:
            try:
                async with slot(), asyncio.timeout(timeout_s):
                    status, wait_s, data = await self._send(method, url, body, headers, query)
            except TimeoutError:
                raise Outage(f"{url} gave no answer within {timeout_s:g} s") from None
            except aiohttp.ClientError as error:
                failure = Outage(f"{url} cannot be reached: {shorten(str(error) or type(error).__name__)}")
                again = repeatable or isinstance(error, aiohttp.ClientConnectorError)
            else:
                if 200 <= status < 300:
                    return _parsed(url, data) if is_json else None
                if status == 429 and (waited_s := time.monotonic() - started + wait_s) < _PATIENCE_S:
                    if waited_s > 60:
                        log.warning(
                            "%s has been too busy for a request for over a minute. It is being waited for.", url
                        )
                    await asyncio.sleep(wait_s * random.uniform(1, 1.5))
                    continue
                failure, again = Refused(url, status, data.decode(errors="replace")), repeatable and status >= 500
            if not again or (failures := failures + 1) == _ATTEMPTS:
                raise failure
            await asyncio.sleep(0.1 * 3**failures * random.random())

    async def _send(
        self, method: str, url: str, body: Any, headers: Mapping[str, str], query: Mapping[str, str | int] | None
    ) -> tuple[int, float, bytes]:
        import aiohttp

        if not self._session:
            self._session = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=None)
            )
        data = bytearray()
        async with self._session.request(
            method, url, json=body, params=query, headers=headers, allow_redirects=False, proxy=_proxy(url)
        ) as response:
            async for chunk in response.content.iter_any():
                data += chunk
                if len(data) > _MAX_BYTES:
                    raise Outage(f"{url} sent more than {_MAX_BYTES // 2**20} MB")
            wait = response.headers.get("Retry-After", "")
            return response.status, max(float(wait), 0.1) if wait.isdecimal() else 1.0, bytes(data)


def _proxy(url: str) -> str | None:
    """Plain HTTP stays inside a cluster, where a proxy for the internet would only be in the way."""
    if not url.startswith("https:") or urllib.request.proxy_bypass(urlsplit(url).netloc):
        return None
    return urllib.request.getproxies().get("https")


def _parsed(url: str, data: bytes) -> Any:
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise Outage(f"{url} did not answer in JSON: {shorten(repr(data))}") from None


class Answer(pydantic.BaseModel):
    """The part of a service's answer that we read."""

    @classmethod
    def of(cls, url: str, value: Any) -> Self:
        try:
            return cls.model_validate(value)
        except pydantic.ValidationError:
            raise Outage(f"{url} gave an answer of another shape than expected: {shorten(repr(value))}") from None
