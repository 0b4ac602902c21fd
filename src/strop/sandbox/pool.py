"""The pool of sandboxes that tools and rewards draw on."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from strop.errors import Outage
from strop.sandbox.fusion import FusionSandbox
from strop.sandbox.local import LocalSandbox, SandboxLauncher
from strop.sandbox.sandbox import Execution, Program, Sandbox
from strop.sandbox.settings import SandboxSettings
from strop.services.http import HttpClient, bearer


class SandboxPool:
    """Hands out sandboxes: warm ones for single programs, and workspaces that last for an episode."""

    def __init__(self, settings: SandboxSettings, http: HttpClient) -> None:
        self.settings = settings
        self._new: Callable[[bool], Sandbox]
        """Makes a sandbox. The argument says whether its files must last from one program to the next."""
        if url := settings.url:
            headers = bearer(settings.api_key_env)
            self._new = lambda keeps_files: FusionSandbox(http, url, headers, keeps_files)
        else:
            launcher = SandboxLauncher.first_working(settings)
            self._new = lambda keeps_files: LocalSandbox(launcher)
        self._warm: list[Sandbox] = []
        self._workspaces = asyncio.Semaphore(settings.max_workspaces)

    async def run(self, program: Program) -> Execution:
        """Run one program in a sandbox where no earlier program has left a trace.

        The sandbox is used again only if this one leaves none either: discarding it is surer than cleaning it.
        """
        sandbox = self._warm.pop() if self._warm else self._new(False)
        try:
            return await sandbox.run(program)
        finally:
            if sandbox.is_clean:
                self._warm.append(sandbox)
            else:
                await sandbox.aclose()

    def fresh(self) -> contextlib.aclosing[Sandbox]:
        """Return a new sandbox that keeps its files until the `async with` block ends."""
        return contextlib.aclosing(self._new(True))

    @contextlib.asynccontextmanager
    async def workspace(self) -> AsyncIterator[Sandbox]:
        """Yield a new sandbox for an episode, waiting while `max_workspaces` are in use."""
        async with self._workspaces, self.fresh() as sandbox:
            yield sandbox

    async def check(self) -> None:
        """Raise an Outage unless a sandbox runs Python."""
        execution = await self.run(Program("6 * 7", echo=True, timeout_s=10))
        if execution.stdout.strip() != "42":
            cause = execution.last_error or execution.limit or repr(execution.stdout)
            raise Outage(f"the sandbox does not run Python: {cause}")

    async def aclose(self) -> None:
        """Close the warm sandboxes."""
        warm, self._warm = self._warm, []
        await asyncio.gather(*(sandbox.aclose() for sandbox in warm))
