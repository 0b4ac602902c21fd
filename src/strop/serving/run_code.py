"""The tool server's route `/run_code`: SandboxFusion's protocol, on strop's own sandbox."""

import base64
import contextlib
from typing import Any, Literal

from pydantic import Base64Bytes, BaseModel, Field

from strop.errors import Outage
from strop.sandbox.pool import SandboxPool
from strop.sandbox.sandbox import Execution, FileError, Program, Sandbox

_MAX_OUTPUT_BYTES = 16 * 2**20
_MAX_TIMEOUT_S = 600


class RunCode(BaseModel):
    """The body of a request to `/run_code`, with SandboxFusion's field names."""

    code: str
    language: Literal["python", "bash"]
    stdin: str | None = None
    run_timeout: float = Field(default=10, gt=0, le=_MAX_TIMEOUT_S)
    memory_limit_mb: int = Field(default=-1, alias="memory_limit_MB")
    files: dict[str, Base64Bytes | None] = Field(default_factory=dict)
    fetch_files: list[str] = Field(default_factory=list)


async def run_code(body: RunCode, sandboxes: SandboxPool, max_memory_mb: int) -> dict[str, Any]:
    """Run the code, and return SandboxFusion's response. A request can lower the memory limit but not raise it."""
    program = Program(
        body.code,
        body.language,
        stdin=body.stdin or "",
        timeout_s=body.run_timeout,
        max_memory_mb=min(body.memory_limit_mb, max_memory_mb) if body.memory_limit_mb > 0 else max_memory_mb,
        max_output_bytes=_MAX_OUTPUT_BYTES,
    )
    response: dict[str, Any] = {"message": "", "compile_result": None, "run_result": None, "executor_pod_name": None}
    files: dict[str, str] = {}
    try:
        # Input may be a task's hidden tests, which must not stay in the memory of a sandbox that is used again.
        if body.stdin or body.files or body.fetch_files:
            async with sandboxes.fresh() as sandbox:
                execution, files = await _run_with_files(body, program, sandbox)
        else:
            execution = await sandboxes.run(program)
    except (Outage, FileError) as error:
        return response | {"status": "SandboxError", "message": str(error), "files": {}}
    status = "Success" if execution.ok else "Failed"
    return response | {"status": status, "run_result": _run_result(execution), "files": files}


def _run_result(execution: Execution) -> dict[str, Any]:
    timed_out = execution.stopped_by == "time"
    return_code = execution.exit_code
    if not return_code:  # a program that a limit stopped must not look as if it had succeeded
        return_code = 0 if execution.ok else 1
    stderr = execution.stderr
    if execution.stopped_by == "memory":
        stderr += "\nMemoryError"
    elif execution.stopped_by and not timed_out:
        stderr += f"\nPast the limit on {execution.limit}."
    return {
        "status": "TimeLimitExceeded" if timed_out else "Finished",
        "execution_time": execution.seconds,
        "return_code": None if timed_out else return_code,
        "stdout": execution.stdout,
        "stderr": stderr,
    }


async def _run_with_files(body: RunCode, program: Program, sandbox: Sandbox) -> tuple[Execution, dict[str, str]]:
    """Write the request's files, run the program, and return its execution and the fetched files in base64."""
    inputs = {path: data for path, data in body.files.items() if data is not None}
    if inputs:
        await sandbox.write(inputs)
    execution = await sandbox.run(program)
    fetched = {}
    for path in body.fetch_files:
        with contextlib.suppress(FileError):  # the protocol leaves a missing file out
            fetched[path] = base64.b64encode(await sandbox.read(path)).decode()
    return execution, fetched
