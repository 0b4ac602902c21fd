"""What a recipe's tools, or its rewards, share while it runs."""

import contextlib
from collections.abc import AsyncIterator
from functools import cached_property

from strop.sandbox.pool import Sandboxes
from strop.sandbox.settings import SandboxSettings
from strop.services.http import Http


class Services:
    def __init__(self, sandbox: SandboxSettings | None = None) -> None:
        self.http = Http()
        self.sandbox_settings = sandbox or SandboxSettings()

    @cached_property
    def sandboxes(self) -> Sandboxes:
        """Made on first use, since a recipe that runs no code must work without isolation."""
        return Sandboxes(self.sandbox_settings, self.http)

    @property
    def has_sandboxes(self) -> bool:
        return "sandboxes" in vars(self)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with contextlib.aclosing(self.http):
            try:
                if self.has_sandboxes:
                    await self.sandboxes.check()
                yield
            finally:
                if self.has_sandboxes:  # a row may have needed the first of them only now
                    await self.sandboxes.aclose()
