"""The HTTP client and the sandboxes that a recipe's tools, or its rewards, share while it runs."""

import contextlib
from collections.abc import AsyncIterator
from functools import cached_property

from strop.sandbox.pool import SandboxPool
from strop.sandbox.settings import SandboxSettings
from strop.services.http import HttpClient


class Services:
    """One HTTP client and one pool of sandboxes. The toolbox has an instance, and the grader has another."""

    def __init__(self, sandbox: SandboxSettings | None = None) -> None:
        self.http = HttpClient()
        self.sandbox_settings = sandbox or SandboxSettings()

    @cached_property
    def sandboxes(self) -> SandboxPool:
        """The pool of sandboxes. It is made on first use, since a recipe that runs no code needs no isolation."""
        return SandboxPool(self.sandbox_settings, self.http)

    @property
    def has_sandboxes(self) -> bool:
        """Whether any tool or reward has asked for `sandboxes` yet."""
        return "sandboxes" in vars(self)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Check that the sandboxes run code, if any are in use, and close all services on exit."""
        async with contextlib.aclosing(self.http):
            try:
                if self.has_sandboxes:
                    await self.sandboxes.check()
                yield
            finally:
                if self.has_sandboxes:  # asked again, since a row may have needed the first one during the run
                    await self.sandboxes.aclose()
