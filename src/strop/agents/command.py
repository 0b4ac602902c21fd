"""Runs a command as an agent. It finds its episode in the variables that the providers' SDKs read."""

import asyncio
import contextlib
import json
import os
import signal
import tempfile
from pathlib import Path
from typing import Any

from strop.agents.policy import AgentFailed, Policy
from strop.episodes.episode import Episode
from strop.episodes.messages import text_of
from strop.errors import Outage
from strop.services.server import TOKEN_VARIABLE

_TAIL_BYTES = 10_000
# Its input is our lifeline: once that closes, however we ended, everything that the command started is killed.
_GUARDED = 'exec 3<&0; (read _ <&3; kill -9 0) & exec /bin/sh -c "$1" <"$2" 3<&-'


async def run_command(command: str, folder: str, answer_field: str, episode: Episode, policy: Policy) -> None:
    with contextlib.ExitStack() as stack:
        scratch, lifeline = stack.enter_context(tempfile.TemporaryDirectory(prefix="strop-agent-")), os.pipe()
        for end in lifeline:
            stack.callback(os.close, end)
        prompt, task_file, stdout, stderr = (Path(scratch, name) for name in ("prompt", "task.json", "out", "err"))
        prompt.write_text(text_of(policy.prompt[-1]), encoding="utf-8")
        task = {"task": _without(episode.task, answer_field), "messages": policy.prompt}
        task_file.write_text(json.dumps(task), encoding="utf-8")
        with stdout.open("wb") as out, stderr.open("wb") as err:
            process = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _GUARDED, "sh", command, prompt),
                stdin=lifeline[0],
                stdout=out,
                stderr=err,
                cwd=folder,
                env=_environment(policy) | {"STROP_TASK_FILE": str(task_file)},
                start_new_session=True,
            )
        try:
            await process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
            await process.wait()
            if output := _tail(stdout):
                episode.notes["stdout"] = output
        if process.returncode == os.EX_TEMPFAIL:
            raise Outage(f"the command: {_tail(stderr)[-1000:]}")
        if process.returncode:
            raise AgentFailed(f"{_tail(stderr)}\nIt exited with status {process.returncode}.".strip())


def _environment(policy: Policy) -> dict[str, str]:
    own = {name: value for name, value in os.environ.items() if name not in (TOKEN_VARIABLE, "ANTHROPIC_AUTH_TOKEN")}
    direct = ",".join(filter(None, [own.get("no_proxy") or own.get("NO_PROXY"), "127.0.0.1"]))
    return own | {
        **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), policy.base_url),
        "ANTHROPIC_BASE_URL": policy.base_url.removesuffix("/v1"),
        **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), policy.api_key),
        **dict.fromkeys(("no_proxy", "NO_PROXY"), direct),
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # it would send every episode to OpenAI, with a key that is ours
    }


def _without(row: dict[str, Any], field: str) -> dict[str, Any]:
    """An agent that gives the model a shell must not also give it the answer."""
    outer, _, inner = field.partition(".")
    if field not in row and isinstance(row.get(outer), dict):
        return row | {outer: _without(row[outer], inner)}
    return {name: value for name, value in row.items() if name != field}


def _tail(path: Path) -> str:
    with path.open("rb") as file:
        skipped = file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        return f"[{skipped:,} bytes cut]\n" * bool(skipped) + file.read(_TAIL_BYTES).decode(errors="replace").strip()
