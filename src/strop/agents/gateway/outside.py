"""The gateway for `agent: outside`, whose agents are processes that strop did not start."""

import asyncio
import contextlib
import json
import logging
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import pydantic

from strop.agents.gateway.server import Gateway
from strop.agents.gateway.session import GatewaySession
from strop.agents.settings import AgentSettings
from strop.apis.body import validated
from strop.apis.exchange import ApiError
from strop.apis.routes import HttpExchange
from strop.errors import Outage
from strop.rewards.built_in.terms import REPORTED_NOTE
from strop.rewards.verdict import one_verdict

log = logging.getLogger(__name__)


class _Finish(pydantic.BaseModel, extra="forbid"):
    """The body with which an agent finishes an episode."""

    reward: pydantic.StrictFloat | dict[str, pydantic.StrictFloat | pydantic.StrictStr] | None = None
    outage: str | None = None


@dataclass(frozen=True)
class _Offer:
    """An episode that waits for an outside agent to open it, and then to finish it."""

    session: GatewaySession
    opened: asyncio.Event = field(default_factory=asyncio.Event)
    finished: asyncio.Queue[_Finish] = field(default_factory=asyncio.Queue)


class OutsideGateway(Gateway):
    """A gateway with two more routes, by which outside agents take episodes and hand them back.

    `POST /episodes` waits until the run has an episode to play. A POST to that episode's `finish_url` ends it.
    """

    def __init__(self, settings: AgentSettings, takes_reward: bool) -> None:
        super().__init__(settings)
        self._takes_reward = takes_reward
        self._timeout_s = settings.process_timeout_s
        self._offers: asyncio.Queue[_Offer | None] = asyncio.Queue()
        """The episodes that no agent has opened yet. None says that the run has ended."""
        self._open: dict[str, _Offer] = {}
        """The open episodes, by the path that finishes them.

        That path is a secret apart from the API key, which code that the model runs may get to see.
        """

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with super().running():
            log.info("Outside agents open episodes with POST %s/episodes", self.listener.url)
            try:
                yield
            finally:
                self._offers.put_nowait(None)

    async def offer(self, session: GatewaySession) -> None:
        """Offer an episode to the outside agents, and return when one has finished it.

        It waits even for an episode that has reached a limit, since the reward is still to come.
        """
        offer = _Offer(session)
        self._offers.put_nowait(offer)
        session.grace_s = self._timeout_s
        try:
            with session.policy.timer.paused():
                await offer.opened.wait()
            finish = await offer.finished.get()
        finally:
            offer.opened.set()  # if it is still in the queue, no agent may get it any more
            self._open = {path: other for path, other in self._open.items() if other is not offer}
        if finish.outage is not None:
            raise Outage(f"the outside agent: {finish.outage[:1000]}")
        if finish.reward is not None:
            session.episode.notes[REPORTED_NOTE] = json.dumps(finish.reward)

    async def route(self, exchange: HttpExchange) -> None:
        if exchange.path == "/episodes":
            await self._open_episode(exchange)
        elif exchange.path.startswith("/finish/"):
            await self._finish_episode(exchange)
        else:
            await super().route(exchange)

    async def _open_episode(self, exchange: HttpExchange) -> None:
        if refusal := self.listener.refusal(exchange.request.headers):
            raise ApiError(*refusal)
        if await exchange.json():
            raise ApiError(400, "Opening an episode takes no fields: the run chooses its task.")
        offer = await exchange.while_connected(self._next_offer())
        offer.opened.set()
        path = f"/finish/{secrets.token_urlsafe(24)}"
        self._open[path] = offer
        session = offer.session
        root = str(exchange.request.base_url).rstrip("/")
        urls = {"base_url": f"{root}/episodes/{session.id}/v1", "api_key": session.key, "finish_url": root + path}
        await exchange.send({"task": session.episode.task, "messages": session.policy.prompt} | urls)

    async def _next_offer(self) -> _Offer:
        while offer := await self._offers.get():
            if not offer.opened.is_set():
                return offer
        self._offers.put_nowait(None)  # for the others who wait
        raise ApiError(410, "The run has ended.")

    async def _finish_episode(self, exchange: HttpExchange) -> None:
        finish = validated(_Finish, await exchange.json())
        offer = self._open.get(exchange.path)
        if not offer:
            raise ApiError(404, "No open episode has this URL. It has been finished, or its time ran out.")
        if finish.outage is None:
            self._check_finish(finish, offer.session)
        self._open.pop(exchange.path).finished.put_nowait(finish)
        await exchange.send({"stop_reason": offer.session.episode.stop_reason if finish.outage is None else "outage"})

    def _check_finish(self, finish: _Finish, session: GatewaySession) -> None:
        if session.episode.is_unplayed:
            raise ApiError(400, 'The episode has had no turn. To give it up, send {"outage": "the cause"}.')
        if finish.reward is None and self._takes_reward:
            raise ApiError(400, "The recipe has `reward: reported`, so a reward is needed.", "reward")
        if finish.reward is not None and not self._takes_reward:
            raise ApiError(400, "The recipe has no `reward: reported`, so this reward would not count.", "reward")
        try:
            one_verdict(0 if finish.reward is None else finish.reward)
        except ValueError as error:
            raise ApiError(400, f"`reward`: {error}", "reward") from None
