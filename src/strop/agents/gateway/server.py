"""The gateway's HTTP server, which passes each request to the session of its episode."""

import contextlib
import hmac
import re
from collections.abc import AsyncIterator, Iterator

from starlette.types import Receive, Scope, Send

from strop.agents.gateway.session import GatewaySession
from strop.agents.policy import Policy
from strop.agents.settings import AgentSettings
from strop.apis.exchange import ApiError
from strop.apis.routes import HttpExchange
from strop.episodes.episode import Episode
from strop.services.server import Listener, key_in

_EPISODE_PATH = re.compile(r"/episodes/(\w+)(/.*)")


class Gateway:
    """Serves the policy over HTTP. Each episode has a URL and a key of its own, for as long as it is played."""

    def __init__(self, settings: AgentSettings) -> None:
        self._settings = settings
        self._sessions: dict[str, GatewaySession] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Listen for requests. The listener asks for no token, since each route checks a secret of its own."""
        with contextlib.closing(Listener(self._settings.host, self._settings.port)) as self.listener:
            async with self.listener.serving(self._app, guarded=False):
                yield

    @contextlib.contextmanager
    def session(self, episode: Episode, policy: Policy) -> Iterator[GatewaySession]:
        """Open the gateway to one episode, and give its policy the URL and the key."""
        session = GatewaySession(episode, policy, self._settings.ignore)
        policy.base_url = f"{self.listener.url}/episodes/{session.id}/v1"
        policy.api_key = session.key
        self._sessions[session.id] = session
        try:
            yield session
        finally:
            self._sessions.pop(session.id).close()

    async def route(self, exchange: HttpExchange) -> None:
        """Serve one request, or raise a `ApiError`."""
        match = _EPISODE_PATH.fullmatch(exchange.path)
        if not match:
            raise ApiError(404, "This is strop's gateway. Use the base URL that the episode was given.")
        session_id, route = match.groups()
        session = self._sessions.get(session_id)
        if not (session and hmac.compare_digest(key_in(exchange.request.headers).encode(), session.key.encode())):
            raise ApiError(401, "No episode that is being played has this URL and key.", code="invalid_api_key")
        await exchange.serve_api(session, route)

    async def _app(self, scope: Scope, receive: Receive, send: Send) -> None:
        await HttpExchange(scope, receive, send).handle(self.route)
