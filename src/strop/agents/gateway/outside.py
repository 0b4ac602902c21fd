"""A gateway whose agents are processes that strop did not start. They open episodes, and finish them."""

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
from strop.apis.exchange import Refusal
from strop.apis.routes import Exchange
from strop.errors import Outage
from strop.rewards.built_in.terms import REPORTED_NOTE
from strop.rewards.verdict import one_verdict

log = logging.getLogger(__name__)


class _Finish(pydantic.BaseModel, extra="forbid"):
    reward: pydantic.StrictFloat | dict[str, pydantic.StrictFloat | pydantic.StrictStr] | None = None
    outage: str | None = None


@dataclass(frozen=True)
class _Offer:
    guest: GatewaySession
    opened: asyncio.Event = field(default_factory=asyncio.Event)
    finished: asyncio.Queue[_Finish] = field(default_factory=asyncio.Queue)


class OutsideGateway(Gateway):
    def __init__(self, settings: AgentSettings, takes_reward: bool) -> None:
        super().__init__(settings)
        self._takes_reward, self._timeout_s = takes_reward, settings.limit_s
        self._offers: asyncio.Queue[_Offer | None] = asyncio.Queue()
        self._open: dict[str, _Offer] = {}
        """By the path that finishes them. It is a secret apart from the key, which the model's code may get to see."""

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with super().running():
            log.info("Outside agents open episodes with POST %s/episodes", self.listener.url)
            try:
                yield
            finally:
                self._offers.put_nowait(None)

    async def offer(self, guest: GatewaySession) -> None:
        """Returns when an agent has finished the episode, even one that is over: its reward is still to come."""
        self._offers.put_nowait(offer := _Offer(guest))
        guest.grace_s = self._timeout_s
        try:
            with guest.policy.clock.paused():
                await offer.opened.wait()
            finish = await offer.finished.get()
        finally:
            offer.opened.set()
            self._open = {path: each for path, each in self._open.items() if each is not offer}
        if finish.outage is not None:
            raise Outage(f"the outside agent: {finish.outage[:1000]}")
        if finish.reward is not None:
            guest.episode.notes[REPORTED_NOTE] = json.dumps(finish.reward)

    async def route(self, exchange: Exchange) -> None:
        if exchange.path == "/episodes":
            await self._open_one(exchange)
        elif exchange.path.startswith("/finish/"):
            await self._finish(exchange)
        else:
            await super().route(exchange)

    async def _open_one(self, exchange: Exchange) -> None:
        if refusal := self.listener.refusal(exchange.request.headers):
            raise Refusal(*refusal)
        if await exchange.json():
            raise Refusal(400, "Opening an episode takes no fields: the run chooses its task.")
        offer = await exchange.while_connected(self._next())
        offer.opened.set()
        self._open[path := f"/finish/{secrets.token_urlsafe(24)}"] = offer
        guest, root = offer.guest, str(exchange.request.base_url).rstrip("/")
        urls = {"base_url": f"{root}/episodes/{guest.id}/v1", "api_key": guest.key, "finish_url": root + path}
        await exchange.send({"task": guest.episode.task, "messages": guest.policy.prompt} | urls)

    async def _next(self) -> _Offer:
        while offer := await self._offers.get():
            if not offer.opened.is_set():
                return offer
        self._offers.put_nowait(None)  # for the others who wait
        raise Refusal(410, "The run has ended.")

    async def _finish(self, exchange: Exchange) -> None:
        finish = validated(_Finish, await exchange.json())
        if not (offer := self._open.get(exchange.path)):
            raise Refusal(404, "No open episode has this URL. It has been finished, or its time ran out.")
        if finish.outage is None:
            self._check(finish, offer.guest)
        self._open.pop(exchange.path).finished.put_nowait(finish)
        await exchange.send({"stop_reason": offer.guest.episode.stop_reason if finish.outage is None else "outage"})

    def _check(self, finish: _Finish, guest: GatewaySession) -> None:
        if guest.episode.is_unplayed:
            raise Refusal(400, 'The episode has had no turn. To give it up, send {"outage": "the cause"}.')
        if finish.reward is None and self._takes_reward:
            raise Refusal(400, "The recipe has `reward: reported`, so a reward is needed.", "reward")
        if finish.reward is not None and not self._takes_reward:
            raise Refusal(400, "The recipe has no `reward: reported`, so this reward would not count.", "reward")
        try:
            one_verdict(0 if finish.reward is None else finish.reward)
        except ValueError as error:
            raise Refusal(400, f"`reward`: {error}", "reward") from None
