"""A sandbox on a SandboxFusion server. The server keeps nothing, so a workspace travels with every call."""

import base64
import inspect
from typing import Any, Literal

from strop.errors import Outage, shorten
from strop.sandbox.guest import cell
from strop.sandbox.sandbox import GRACE_S, Execution, Limit, Program, Sandbox
from strop.services.http import Answer, Http, route

_STATE = "state.tgz"
_WITH_STATE = """
root=$PWD; export HOME=$root/workspace TMPDIR=$root/tmp; mkdir -p "$HOME" "$TMPDIR"
[ -f {state} ] && tar xzf {state}
(cd "$HOME" && exec {interpreter} "$root/program"); status=$?
tar czf {state} workspace tmp 2>/dev/null
exit $status
"""


class _Result(Answer):
    status: Literal["Finished", "Error", "TimeLimitExceeded"]
    execution_time: float | None = None
    return_code: int | None = None
    stdout: str | None = None
    stderr: str | None = None


class _Response(Answer):
    status: Literal["Success", "Failed", "SandboxError"]
    message: str | None = None
    run_result: _Result | None = None
    files: dict[str, str] | None = None


class FusionSandbox(Sandbox):
    def __init__(self, http: Http, url: str, headers: dict[str, str], keeps_files: bool) -> None:
        self._http, self._url, self._headers = http, route(url, "/run_code"), headers
        self._state: dict[str, str] | None = {} if keeps_files else None

    async def run(self, program: Program) -> Execution:
        limits = {"run_timeout": program.timeout_s, "memory_limit_MB": program.max_memory_mb}
        body = {"stdin": program.stdin, **limits, **self._code(program)}
        answer = await self._http.ask(self._url, body, timeout_s=program.timeout_s + GRACE_S, headers=self._headers)
        response = _Response.of(self._url, answer)
        if response.status == "SandboxError" or not (result := response.run_result) or result.status == "Error":
            raise Outage(f"{self._url} could not run the code: {shorten(response.message or repr(answer))}")
        out, errors, most = result.stdout or "", result.stderr or "", program.max_output_bytes
        limit: Limit | None = "time" if result.status == "TimeLimitExceeded" else None
        limit = "output" if len(out) + len(errors) > most else limit
        if self._state is not None:
            self._state = response.files or self._state
            limit = limit or (None if response.files else "disk")  # a server leaves out a file that is too large
        exit_code = -9 if result.return_code is None else result.return_code
        return Execution(out[:most], errors[:most], exit_code, limit, result.execution_time or 0.0)

    def _code(self, program: Program) -> dict[str, Any]:
        code = program.code
        if program.language == "python":
            code = f"{inspect.getsource(cell)}\nsys.exit(execute({code!r}, new_main(), {program.echo}))"
        if self._state is None:
            return {"language": program.language, "code": code}
        files = self._state | {"program": base64.b64encode(code.encode(errors="replace")).decode()}
        script = _WITH_STATE.format(state=_STATE, interpreter={"python": "python3", "bash": "bash"}[program.language])
        return {"language": "bash", "code": script, "files": files, "fetch_files": [_STATE]}

    async def aclose(self) -> None:
        self._state = None
