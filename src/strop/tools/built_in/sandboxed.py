"""The built-in `python` and `bash`."""

import signal
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic import Field, PositiveFloat, PositiveInt

from strop.episodes.episode import CallStatus
from strop.errors import InputError
from strop.sandbox.pool import Sandboxes
from strop.sandbox.sandbox import Execution, Program, Sandbox
from strop.sandbox.settings import SandboxSettings
from strop.tools.functions import Functions
from strop.tools.provider import Context, ToolSettings
from strop.tools.result import Observation
from strop.workers.code import UserCode

_BEFORE_A_LIMIT_CHARS = 300
# The command comes on standard input, since an argument has a small limit. A remote workspace moves between calls.
_SHELL = (
    '__command=$(cat); exec </dev/null; __state=$TMPDIR/.shell; __home=$HOME; . "$__state" 2>/dev/null; '
    '__save() { export -n HOME TMPDIR PWD OLDPWD SHLVL; export -p; printf "cd %q\\n" "${PWD/#$__home/.}"; }; '
    """trap '{ __save >"$__state"; } 2>/dev/null' EXIT; eval "$__command\""""
)


class _Limits(ToolSettings):
    timeout_s: PositiveFloat = 10.0
    max_concurrent: PositiveInt = 16
    max_memory_mb: int = Field(default=1024, ge=32)

    is_service: ClassVar[bool] = True
    idle_keys: ClassVar[set[str]] = {"in_process"}
    keeps_end: ClassVar[bool] = True


class PythonSettings(_Limits):
    keep_state: bool = False

    @property
    def needs_workspace(self) -> bool:
        return self.keep_state


class BashSettings(_Limits):
    timeout_s: PositiveFloat = 30.0

    @property
    def needs_workspace(self) -> bool:
        return True


class InWorkspace(Functions):
    """Its function takes the episode's sandbox as `workspace`."""

    uses_workspace = True

    def __init__(self, settings: ToolSettings, context: Context, function: Any) -> None:
        self._sandboxes: Sandboxes = context.services.sandboxes
        super().__init__(settings, UserCode(str(settings.use), partial(function, workspace=None)))

    def hidden_arguments(self, row: dict[str, Any], workspace: Sandbox | None) -> dict[str, Any]:
        return {"workspace": workspace if self.uses_workspace else None}

    async def _run(self, program: Program, workspace: Sandbox | None) -> Observation:
        program = replace(program, timeout_s=self.settings.timeout_s, max_memory_mb=self.settings.max_memory_mb)
        return _described(await (workspace or self._sandboxes).run(program), program, self._sandboxes.settings)


class Python(InWorkspace):
    def __init__(self, settings: PythonSettings, context: Context) -> None:
        if settings.keep_state and context.services.sandbox_settings.url:
            raise InputError(
                "tools: SandboxFusion has no sessions, so python cannot `keep_state` there. "
                "Run `strop tools serve` on that machine, and use the tool `remote`."
            )
        self.uses_workspace = context.has_workspace

        async def python(code: str, workspace: Sandbox | None) -> Observation:
            return await self._run(Program(code, echo=True, keep_state=settings.keep_state), workspace)

        python.__doc__ = "Run Python code, and return what it prints and the value of its last line."
        python.__doc__ += " Variables last from call to call." * settings.keep_state
        super().__init__(settings, context, python)


class Bash(InWorkspace):
    def __init__(self, settings: BashSettings, context: Context) -> None:
        super().__init__(settings, context, self._bash)

    async def _bash(self, command: str, workspace: Sandbox) -> Observation:
        """Run a bash command in your workspace, and return its output. There is no network."""
        return await self._run(Program(_SHELL, "bash", stdin=command), workspace)


def _described(done: Execution, program: Program, sandbox: SandboxSettings) -> Observation:
    lost = " Python's variables are lost." * done.state_lost
    if not done.limit:
        text = f"{done.stdout}\n{done.stderr}".strip()
        if done.exit_code < 0:
            text += f"\nEnded by a signal: {signal.strsignal(-done.exit_code)}."
        elif done.exit_code and (program.language == "bash" or not done.stderr.strip()):
            text += f"\nExit status {done.exit_code}."
        return Observation((text + lost).strip(), status="error" if done.exit_code else "ok")
    reasons: dict[str, tuple[CallStatus, str]] = {
        "time": ("timeout", f"it ran for more than {program.timeout_s:g} s"),
        "memory": ("memory", f"it needed more than {program.max_memory_mb:,} MB of memory"),
        "output": ("limit", "it printed too much"),
        "processes": ("limit", f"it started more than {sandbox.max_processes} processes or threads"),
        "disk": (
            "limit",
            "its files are too large" if sandbox.url else f"its files took more than {sandbox.max_disk_mb:,} MB",
        ),
    }
    status, reason = reasons[done.limit]
    printed = (done.stdout + done.stderr * (done.limit == "time")).rstrip()
    text = f"{printed[:_BEFORE_A_LIMIT_CHARS]}\nStopped: {reason}.{lost}".strip()
    return Observation(text, status=status, truncated=len(printed) > _BEFORE_A_LIMIT_CHARS)
