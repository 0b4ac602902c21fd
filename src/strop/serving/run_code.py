"""SandboxFusion's `/run_code`, on our own sandbox."""

import base64
import contextlib
from typing import Any, Literal

from pydantic import Base64Bytes, BaseModel, Field

from strop.errors import Outage
from strop.sandbox.pool import Sandboxes
from strop.sandbox.sandbox import Execution, FileError, Program, Sandbox

_MAX_OUTPUT_BYTES = 16 * 2**20
_MAX_TIMEOUT_S = 600


class RunCode(BaseModel):
    code: str
    language: Literal["python", "bash"]
    stdin: str | None = None
    run_timeout: float = Field(default=10, gt=0, le=_MAX_TIMEOUT_S)
    memory_limit_mb: int = Field(default=-1, alias="memory_limit_MB")
    files: dict[str, Base64Bytes | None] = Field(default_factory=dict)
    fetch_files: list[str] = Field(default_factory=list)


async def run_code(asked: RunCode, sandboxes: Sandboxes, max_memory_mb: int) -> dict[str, Any]:
    memory_mb = min(asked.memory_limit_mb, max_memory_mb) if asked.memory_limit_mb > 0 else max_memory_mb
    limits = asked.run_timeout, memory_mb, _MAX_OUTPUT_BYTES
    program = Program(asked.code, asked.language, asked.stdin or "", False, False, *limits)
    answer: dict[str, Any] = {"message": "", "compile_result": None, "run_result": None, "executor_pod_name": None}
    try:
        # Input may be a task's hidden tests, which must not stay in the memory of a sandbox that is used again.
        if asked.stdin or asked.files or asked.fetch_files:
            async with sandboxes.fresh() as sandbox:
                done, files = await _with_files(asked, program, sandbox)
        else:
            done, files = await sandboxes.run(program), {}
    except (Outage, FileError) as error:
        return answer | {"status": "SandboxError", "message": str(error), "files": {}}
    is_late = done.stopped_by == "time"
    stopped = {None: "", "time": "", "memory": "\nMemoryError"}.get(
        done.stopped_by, f"\nPast the limit on {done.limit}."
    )
    result = {
        "status": "TimeLimitExceeded" if is_late else "Finished",
        "execution_time": done.seconds,
        "return_code": None if is_late else done.exit_code or int(not done.ok),
        "stdout": done.stdout,
        "stderr": done.stderr + stopped,
    }
    return answer | {"status": "Success" if done.ok else "Failed", "run_result": result, "files": files}


async def _with_files(asked: RunCode, program: Program, sandbox: Sandbox) -> tuple[Execution, dict[str, str]]:
    if given := {path: data for path, data in asked.files.items() if data is not None}:
        await sandbox.write(given)
    done, files = await sandbox.run(program), {}
    for path in asked.fetch_files:
        with contextlib.suppress(FileError):  # the protocol leaves a missing file out
            files[path] = base64.b64encode(await sandbox.read(path)).decode()
    return done, files
