"""The client of a SandboxFusion server, or of any other with its `/run_code` route."""

import base64
import inspect
from typing import Any, Literal

from strop.errors import Outage, shorten
from strop.sandbox.guest import cell
from strop.sandbox.sandbox import GRACE_S, Execution, Limit, Program, Sandbox
from strop.services.http import HttpClient, ServiceResponse, route

_STATE = "state.tgz"
_LIMIT_MEMORY = """
import resource
try:
    with open("/proc/self/statm") as statm:
        limit = int(statm.read().split()[5]) * resource.getpagesize() + {megabytes} * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
except (OSError, ValueError):  # the server has set a lower one
    pass
"""
_WITH_STATE = """
root=$PWD; export HOME=$root/workspace TMPDIR=$root/tmp; mkdir -p "$HOME" "$TMPDIR"
[ -f {state} ] && tar xzf {state}
(cd "$HOME" && exec {interpreter} "$root/program"); status=$?
tar czf {state} workspace tmp 2>/dev/null
exit $status
"""


class _Result(ServiceResponse):
    status: Literal["Finished", "Error", "TimeLimitExceeded"]
    execution_time: float | None = None
    return_code: int | None = None
    stdout: str | None = None
    stderr: str | None = None


class _Response(ServiceResponse):
    status: Literal["Success", "Failed", "SandboxError"]
    message: str | None = None
    run_result: _Result | None = None
    files: dict[str, str] | None = None


class FusionSandbox(Sandbox):
    """A sandbox on a SandboxFusion server. The server keeps nothing, so a workspace travels with every call."""

    def __init__(self, http: HttpClient, url: str, headers: dict[str, str], keeps_files: bool) -> None:
        self._http = http
        self._url = route(url, "/run_code")
        self._headers = headers
        self._state: dict[str, str] | None = {} if keeps_files else None
        """The workspace's archive in base64, under its file name. It is None if no files are kept."""

    async def run(self, program: Program) -> Execution:
        body = {"stdin": program.stdin, "run_timeout": program.timeout_s, **self._code_fields(program)}
        answer = await self._http.ask(self._url, body, timeout_s=program.timeout_s + GRACE_S, headers=self._headers)
        response = _Response.of(self._url, answer)
        result = response.run_result
        if response.status == "SandboxError" or not result or result.status == "Error":
            raise Outage(f"{self._url} could not run the code: {shorten(response.message or repr(answer))}")
        stdout, stderr = result.stdout or "", result.stderr or ""
        max_chars = program.max_output_bytes
        limit: Limit | None = None
        if len(stdout) + len(stderr) > max_chars:
            limit = "output"
        elif result.status == "TimeLimitExceeded":
            limit = "time"
        elif self._state is not None and not response.files:  # a server leaves out a file that is too large
            limit = "disk"
        if self._state is not None and response.files:
            self._state = response.files
        exit_code = -9 if result.return_code is None else result.return_code
        return Execution(stdout[:max_chars], stderr[:max_chars], exit_code, limit, result.execution_time or 0.0)

    def _code_fields(self, program: Program) -> dict[str, Any]:
        """Return the request's code and files. To keep files, a script unpacks them first and packs them after."""
        code = program.code
        # Not the server's `memory_limit_MB`. That limits address space, of which threads and numpy reserve gigabytes.
        if program.language == "python":
            limit = _LIMIT_MEMORY.format(megabytes=program.max_memory_mb)
            code = f"{inspect.getsource(cell)}{limit}sys.exit(execute({code!r}, new_main(), {program.echo}))"
        else:
            code = f"ulimit -d {program.max_memory_mb * 1024} 2>/dev/null; {code}"
        if self._state is None:
            return {"language": program.language, "code": code}
        files = self._state | {"program": base64.b64encode(code.encode(errors="replace")).decode()}
        script = _WITH_STATE.format(state=_STATE, interpreter={"python": "python3", "bash": "bash"}[program.language])
        return {"language": "bash", "code": script, "files": files, "fetch_files": [_STATE]}

    async def aclose(self) -> None:
        self._state = None
