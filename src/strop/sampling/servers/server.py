"""What vLLM and SGLang have in common as replicas.

An update aborts the running requests and waits for them, so each answer comes from one known version of the weights.
The pool asks again from the tokens that were sampled, which also computes their cache anew.
"""

import abc
import asyncio
import contextlib
import logging
import math
import re
import shlex
import time
import uuid
from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

from strop.episodes.routes import Choices, tidy
from strop.errors import Diverged, InputError, Outage, RunError
from strop.sampling.pool.replica import ReplicaSession
from strop.sampling.sampler import Generation, SamplerSettings, SamplingParams, Scores, Usage
from strop.sampling.servers.process import ServerProcess, free_port
from strop.services.http import Answer, Http, Refused, bearer

log = logging.getLogger(__name__)

_HEALTH_S = 30.0
_ABORT_EVERY_S = 0.2
_MAX_SPARE_IDS = 1024
_MISSING = -9999.0


@dataclass(frozen=True)
class Served:
    """What a server has to be able to do."""

    path: str
    dtype: str
    context_tokens: int
    vocabulary: int
    head_rows: int
    lora_rank: int | None = None
    is_frozen: bool = False
    gpus: int = 1
    memory_share: float = 0.9
    """Of a GPU that it shares with a learner."""
    route_shape: tuple[int, int] | None = None
    """If its routers are to be replayed: the layers, and how many experts a token gets in each."""


class _Model(Answer):
    id: str
    root: str | None = None
    max_model_len: int | None = None


class _Models(Answer):
    data: list[_Model]


class Server(abc.ABC):
    OLDEST: ClassVar[tuple[int, ...]]
    COMMAND: ClassVar[list[str]]
    CURE: ClassVar[str]
    """How to start it so that it has the routes and the log-probabilities that we need."""

    def __init__(self, settings: SamplerSettings, served: Served, url: str | None, shares_device: bool) -> None:
        self._settings, self._served = settings, served
        self.shares_device = shares_device
        self._port = None if url else free_port()
        self.url = self.name = url.removesuffix("/v1") if url else f"http://127.0.0.1:{self._port}"
        self._key = uuid.uuid4().hex
        self._headers = bearer(settings.api_key_env) if url else {"Authorization": f"Bearer {self._key}"}
        self._http, self._stack = Http(), contextlib.AsyncExitStack()
        self._process: ServerProcess | None = None
        self._open, self._version, self._is_asleep = asyncio.Event(), 0, False
        self._running: set[str] = set()
        self._is_inspected = False
        self._adapter: str | None = None
        self._busy_s, self._busy_since = 0.0, 0.0
        spare = range(served.vocabulary, served.head_rows)  # rows of the head that are no tokens
        self._bias = {str(id): -100.0 for id in spare} if len(spare) <= _MAX_SPARE_IDS else {}

    @abc.abstractmethod
    def _launch(self, path: str) -> tuple[list[str], dict[str, str]]:
        """The flags and the environment to start it with."""

    @abc.abstractmethod
    async def _own_version(self) -> str: ...

    @abc.abstractmethod
    async def _generate(self, id: str, ids: Sequence[int], params: SamplingParams) -> tuple[list[int], list[Any], Any]:
        """The ids, their log-probabilities, and the routed experts as an array or None."""

    @abc.abstractmethod
    async def _score(self, ids: Sequence[int], start: int, top_k: int) -> list[tuple[Any, dict[int, float]]]:
        """For each id from `start` on: its log-probability, and those of the likeliest ids."""

    @abc.abstractmethod
    async def _abort(self, requests: Sequence[str]) -> None: ...

    @abc.abstractmethod
    async def _load(self, folder: Path, version: int) -> None: ...

    @abc.abstractmethod
    async def _unload_adapter(self) -> None: ...

    @abc.abstractmethod
    async def _sleep(self) -> None: ...

    @abc.abstractmethod
    async def _wake(self) -> None: ...

    async def start(self, path: str) -> Self:
        """Starts it on the model at `path`, unless it has a URL. Then checks that it is fit for the job."""
        self._stack.push_async_callback(self._http.aclose)
        try:
            if self._port:
                await self._spawn(path)
            else:
                self._stack.push_async_callback(self._leave)
            await self._inspect()
            self._is_inspected = True
            if router := self._settings.router:
                await self._stack.enter_async_context(self._registered(router))
        except BaseException:
            await self.aclose()
            raise
        return self

    async def _spawn(self, path: str) -> None:
        settings, (flags, environment) = self._settings, self._launch(path)
        command = shlex.split(settings.command) if settings.command else self.COMMAND
        address = ["--host", "127.0.0.1", "--port", str(self._port)]
        self._process = ServerProcess([*command, *flags, *address, *shlex.split(settings.flags)], environment)
        self._stack.push_async_callback(self._process.aclose)
        deadline = time.monotonic() + settings.timeout_s
        while not (ending := self._process.ending()) and time.monotonic() < deadline:
            with contextlib.suppress(Outage):
                await self._http.ask(f"{self.url}/health", timeout_s=_HEALTH_S, is_json=False)
                return
            await asyncio.sleep(0.5)
        cause = ending or f"it is not up after `sampler.timeout_s`. {self._process.said()}"
        if self._served.route_shape:
            cause += "\nNot every build can return its experts. With `model.router_replay: false` it is not asked to."
        raise RunError(f"sampler: `{shlex.join(command)}` did not start: {cause}")

    async def _leave(self) -> None:
        """A server that is not ours is left awake, and without our adapter."""
        with contextlib.suppress(Outage, InputError, RunError, TimeoutError):
            async with asyncio.timeout(_HEALTH_S):
                if self._is_asleep:
                    await self._wake()
                await self._unload_adapter()

    async def _inspect(self) -> None:
        served, use = self._served, self._settings.use
        version = await self._own_version()
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < self.OLDEST:
            raise InputError(
                f"sampler: {self.url} is {use} {version}. It must be {'.'.join(map(str, self.OLDEST))} or later."
            )
        [model, *_] = _Models.of(self.url, await self._ask("/v1/models")).data
        self.model_names = {model.id, model.root or model.id}
        if (model.max_model_len or math.inf) <= served.context_tokens:
            raise InputError(
                f"sampler: {self.url} takes {model.max_model_len:,} tokens, and needs more than the "
                f"{served.context_tokens:,} of `rollout.max_context_tokens`."
            )
        self._open.set()
        if served.is_frozen:
            return
        # Sampled at a high temperature, a token cannot have the log-probability that it has without any.
        tried = await self.generate([0, 1], SamplingParams(4, temperature=2.0))
        raw = await self.score([0, 1, *tried.ids], 2)
        rounding = 1e-3 if served.dtype == "float32" else 0.05
        if all(abs(one - other) < rounding for one, other in zip(tried.logprobs, raw.logprobs, strict=True)):
            raise InputError(f"sampler: {self.url} gives log-probabilities from before the temperature. {self.CURE}")

    @contextlib.asynccontextmanager
    async def _registered(self, router: str) -> AsyncIterator[None]:
        """With sglang-router, for others' requests. Ours go to each server directly."""
        listed = (await self._http.ask(f"{router}/workers", timeout_s=_HEALTH_S))["workers"]
        if any(worker["url"] == self.url for worker in listed):
            yield
            return
        added = await self._http.ask(
            f"{router}/workers", {"url": self.url, "worker_type": "regular"}, timeout_s=_HEALTH_S
        )
        try:
            yield
        finally:
            with contextlib.suppress(Outage):
                await self._http.ask(f"{router}/workers/{added['worker_id']}", timeout_s=5, method="DELETE")

    async def _ask(self, path: str, body: Any = None, is_json: bool = True) -> Any:
        try:
            return await self._http.ask(
                self.url + path, body, timeout_s=self._settings.timeout_s, headers=self._headers, is_json=is_json
            )
        except Refused as refused:
            if refused.status in (401, 403, 404):
                raise InputError(f"sampler: {refused}\n{self.CURE}") from None
            raise refused if refused.status >= 500 else RunError(f"The sampler {refused}") from None
        except Outage as outage:
            raise Outage(f"{outage}\n{self._process.said()}") if self._process else outage from None

    async def _post(self, path: str, body: Any = None) -> None:
        await self._ask(path, body or {}, is_json=False)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise RunError(f"{self.url} does not answer as {self._settings.use} does ({error!r}).") from None

    async def generate(
        self, ids: Sequence[int], params: SamplingParams, stay: ReplicaSession | None = None
    ) -> Generation:
        while not self._open.is_set():
            await self._open.wait()
        if not self._running:
            self._busy_since = time.monotonic()
        self._running.add(id := uuid.uuid4().hex)
        try:
            with self._reading():
                version, (sampled, logprobs, experts) = self._version, await self._generate(id, ids, params)
        finally:
            self._running.remove(id)
            if not self._running:
                self._busy_s += time.monotonic() - self._busy_since
        if len(sampled) != len(logprobs) or max(sampled, default=0) >= self._served.vocabulary:
            raise RunError(f"{self.url} gave an id that is no token, or one without a log-probability.")
        if not sampled and self._open.is_set():
            raise Outage("it ended a request without a token")
        if (routes := self._routes(experts, len(ids) + len(sampled) - 1) if sampled else ()) is None:
            return Generation((), (), (), "length")
        return Generation(tuple(sampled), tuple(map(_finite, logprobs)), (version,) * len(sampled), "length", routes)

    async def end_stay(self, stay: ReplicaSession) -> None:  # noqa: B027
        """A server keeps nothing for an episode but its prefix cache."""

    def _routes(self, experts: Any, tokens: int) -> tuple[Choices, ...] | None:
        """None if a request was aborted and has lost them. Its tokens are then sampled again."""
        if not (shape := self._served.route_shape):
            return ()
        if experts is not None and experts.shape[1:] == shape and len(experts) >= tokens and experts.min() >= 0:
            return (tidy(experts[:tokens]),)
        if not self._open.is_set():
            return None
        if self._is_inspected:
            raise RunError(
                f"{self.url} did not give the experts of all tokens. `model.router_replay: false` does without."
            )
        log.warning(
            "%s gives no experts, so routers are not replayed. It needs --enable-return-routed-experts.", self.url
        )
        self._served = replace(self._served, route_shape=None)
        return ()

    async def score(self, ids: Sequence[int], start: int = 1, top_k: int = 0) -> Scores:
        vocabulary = self._served.vocabulary
        with self._reading():
            scored = await self._score(ids, start, top_k) if start < len(ids) else []
            if any(id >= vocabulary for _, top in scored for id in top):  # rare, and it has taken a token's place
                scored = await self._score(ids, start, top_k + self._served.head_rows - vocabulary)
        if len(scored) != max(len(ids) - start, 0):
            raise RunError(f"{self.url} scored other tokens than it was asked to.")
        tops = [
            sorted(((id, top[id]) for id in top if id < vocabulary), key=lambda item: -item[1])[:top_k]
            for _, top in scored
        ]
        top_ids, top_logprobs = ([[item[part] for item in top] for top in tops] for part in (0, 1))
        return Scores([_finite(logprob) for logprob, _ in scored], top_ids, top_logprobs)  # type: ignore[arg-type]

    async def load_weights(self, folder: Path, version: int) -> None:
        await self._drain()
        if self._is_asleep:
            await self._wake()
            self._is_asleep = False
        await self._load(folder, version)
        self._version = version
        self._open.set()

    async def release(self, until_update: bool = False) -> Usage:
        if until_update and not self._is_asleep:
            await self._drain()
            await self._sleep()
            self._is_asleep = True
        now = time.monotonic()
        busy_s = self._busy_s + (now - self._busy_since if self._running else 0.0)
        self._busy_s, self._busy_since = 0.0, now
        return Usage(busy_s)

    async def _drain(self) -> None:
        self._open.clear()
        deadline = time.monotonic() + self._settings.timeout_s
        while self._running:  # again and again, since a request may still have been on its way
            if time.monotonic() > deadline:
                raise Outage("it does not abort its requests")
            await self._abort(list(self._running))
            for _ in range(20):
                await asyncio.sleep(_ABORT_EVERY_S / 20 * bool(self._running))

    async def check(self) -> None:
        if self._process and (ending := self._process.ending()):
            raise Outage(ending)
        await self._http.ask(f"{self.url}/v1/models", timeout_s=_HEALTH_S, headers=self._headers)

    async def aclose(self) -> None:
        await self._stack.aclose()


def _finite(logprob: Any) -> float:
    if not isinstance(logprob, int | float) or not math.isfinite(logprob) or logprob == _MISSING:
        raise Diverged("The sampler's output is not finite: its weights are damaged, or training has diverged.")
    return float(logprob)
