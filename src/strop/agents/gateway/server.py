"""The gateway's routes. Each episode has a URL and a key of its own, for as long as it is played."""

import contextlib
import hmac
import re
from collections.abc import AsyncIterator, Iterator

from starlette.types import Receive, Scope, Send

from strop.agents.gateway.session import GatewaySession
from strop.agents.policy import Policy
from strop.agents.settings import AgentSettings
from strop.apis.exchange import Refusal
from strop.apis.routes import Exchange
from strop.episodes.episode import Episode
from strop.services.server import Listener, key_in

_EPISODE = re.compile(r"/episodes/(\w+)(/.*)")


class Gateway:
    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._guests: dict[str, GatewaySession] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        with contextlib.closing(Listener(self._settings.host, self._settings.port)) as self.listener:
            async with self.listener.serving(self._app, guarded=False):
                yield

    @contextlib.contextmanager
    def admit(self, episode: Episode, policy: Policy) -> Iterator[GatewaySession]:
        guest = GatewaySession(episode, policy, self._settings.ignore)
        policy.base_url, policy.api_key = f"{self.listener.url}/episodes/{guest.id}/v1", guest.key
        self._guests[guest.id] = guest
        try:
            yield guest
        finally:
            self._guests.pop(guest.id).close()

    async def route(self, exchange: Exchange) -> None:
        if not (path := _EPISODE.fullmatch(exchange.path)):
            raise Refusal(404, "This is strop's gateway. Use the base URL that the episode was given.")
        guest = self._guests.get(path[1])
        if not (guest and hmac.compare_digest(key_in(exchange.request.headers).encode(), guest.key.encode())):
            raise Refusal(401, "No episode that is being played has this URL and key.", code="invalid_api_key")
        await exchange.converse(guest, path[2])

    async def _app(self, scope: Scope, receive: Receive, send: Send) -> None:
        await Exchange(scope, receive, send).handle(self.route)
