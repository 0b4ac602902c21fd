"""Hands out sandboxes: warm ones for single programs, and workspaces that last for an episode."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from strop.errors import Outage
from strop.sandbox.fusion import FusionSandbox
from strop.sandbox.local import Launcher, LocalSandbox
from strop.sandbox.sandbox import Execution, Program, Sandbox
from strop.sandbox.settings import SandboxSettings
from strop.services.http import Http, bearer


class Sandboxes:
    def __init__(self, settings: SandboxSettings, http: Http) -> None:
        self.settings = settings
        self._new: Callable[[bool], Sandbox]
        if url := settings.url:
            headers = bearer(settings.api_key_env)
            self._new = lambda keeps_files: FusionSandbox(http, url, headers, keeps_files)
        else:
            launcher = Launcher.that_works(settings)
            self._new = lambda keeps_files: LocalSandbox(launcher)
        self._warm: list[Sandbox] = []
        self._workspaces = asyncio.Semaphore(settings.max_workspaces)

    async def run(self, program: Program) -> Execution:
        """Where no earlier program has left a trace. Discarding a sandbox that has any is surer than cleaning it."""
        sandbox = self._warm.pop() if self._warm else self._new(False)
        try:
            return await sandbox.run(program)
        finally:
            if sandbox.is_clean:
                self._warm.append(sandbox)
            else:
                await sandbox.aclose()

    def fresh(self) -> contextlib.aclosing[Sandbox]:
        return contextlib.aclosing(self._new(True))

    @contextlib.asynccontextmanager
    async def workspace(self) -> AsyncIterator[Sandbox]:
        async with self._workspaces, self.fresh() as sandbox:
            yield sandbox

    async def check(self) -> None:
        if (done := await self.run(Program("6 * 7", echo=True, timeout_s=10))).stdout.strip() != "42":
            raise Outage(f"the sandbox does not run Python: {done.last_error or done.limit or repr(done.stdout)}")

    async def aclose(self) -> None:
        await asyncio.gather(*(self._warm.pop().aclose() for _ in list(self._warm)))
