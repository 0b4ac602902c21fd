"""Runs a shell command as an agent. It finds the gateway in the variables that OpenAI's and Anthropic's SDKs read."""

import json
import os
import shlex
import signal
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from strop.agents.policy import AgentFailed, Policy
from strop.episodes.episode import Episode
from strop.episodes.messages import text_of
from strop.errors import Outage
from strop.services.server import TOKEN_VARIABLE
from strop.workers.guarded import GuardedProcess
from strop.workers.output import Tail

_TAIL_BYTES = 10_000
_WITHHELD_VARIABLES = (TOKEN_VARIABLE, "ANTHROPIC_AUTH_TOKEN")


async def run_command(command: str, folder: str, answer_field: str, episode: Episode, policy: Policy) -> None:
    """Run the command in `folder` for one episode, with the prompt's last message as its standard input.

    The end of what it prints becomes the episode's note `stdout`. The exit status 75 (EX_TEMPFAIL) raises an Outage,
    and any other failure AgentFailed. Whatever the command has started is killed when it ends.
    """
    with tempfile.TemporaryDirectory(prefix="strop-agent-") as scratch:
        prompt_file = Path(scratch, "prompt")
        prompt_file.write_text(text_of(policy.prompt[-1]), encoding="utf-8")
        # An agent that gives the model a shell must not also give it the answer.
        task = {"task": _without_field(episode.task, answer_field), "messages": policy.prompt}
        task_file = Path(scratch, "task.json")
        task_file.write_text(json.dumps(task), encoding="utf-8")
        process = GuardedProcess(
            ["/bin/sh", "-c", command],
            environment=_environment(policy) | {"STROP_TASK_FILE": str(task_file)},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            folder=folder,
            redirections=f"<{shlex.quote(str(prompt_file))}",
        )
        stdout, stderr = Tail(process.popen.stdout, _TAIL_BYTES), Tail(process.popen.stderr, _TAIL_BYTES)
        try:
            status = await process.wait()
        finally:
            process.kill()
            await process.wait()
            if output := stdout.text():
                episode.notes["stdout"] = output
        if status == os.EX_TEMPFAIL:
            raise Outage(f"the command: {stderr.text()[-1000:]}")
        if status in (-signal.SIGKILL, 128 + signal.SIGKILL):  # the second is how a shell reports it
            raise Outage("the command was killed from outside, as by a machine that is out of memory")
        if status:
            raise AgentFailed(f"{stderr.text()}\nIt exited with status {status}.".strip())


def _environment(policy: Policy) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in _WITHHELD_VARIABLES}
    unproxied_hosts = inherited.get("no_proxy") or inherited.get("NO_PROXY")
    no_proxy = f"{unproxied_hosts},127.0.0.1" if unproxied_hosts else "127.0.0.1"
    return inherited | {
        "OPENAI_BASE_URL": policy.base_url,
        "OPENAI_API_BASE": policy.base_url,
        "ANTHROPIC_BASE_URL": policy.base_url.removesuffix("/v1"),
        "OPENAI_API_KEY": policy.api_key,
        "ANTHROPIC_API_KEY": policy.api_key,
        "no_proxy": no_proxy,
        "NO_PROXY": no_proxy,
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # it would send every episode to OpenAI, with a key that is ours
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",  # telemetry, and side requests that would be turns
    }


def _without_field(row: dict[str, Any], field: str) -> dict[str, Any]:
    """Return a copy of the row that lacks the field. A name with dots reaches into nested fields."""
    outer, _, inner = field.partition(".")
    if field not in row and isinstance(row.get(outer), dict):
        return row | {outer: _without_field(row[outer], inner)}
    return {name: value for name, value in row.items() if name != field}
