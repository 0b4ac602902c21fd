"""The real Codex CLI and Claude Code against the real gateway. The sampler follows a script.

They call their makers' clouds, so they run only where they can reach nothing. tests/engines/setup.sh installs them.
"""

import json
import re
from pathlib import Path

import pytest
from support.scripted import chat_for, hermes, is_on_record, play, results

pytestmark = pytest.mark.engines


def documented(program):
    """Return the command that the manual gives."""
    manual = (Path(__file__).parents[2] / "docs/gateway.md").read_text()
    return " ".join(re.search(rf"command: >-\n( +{program} .*?)\n```", manual, re.S)[1].split())


@pytest.mark.parametrize("template", ["qwen3", "qwen3_vl"])
@pytest.mark.parametrize(
    ("program", "flags", "tool", "arguments"),
    [
        ("codex", "", "exec_command", {"cmd": "echo $((6 * 7))"}),
        ("codex", "--model gpt-6.3-astra", "exec", {"input": "text(6 * 7)"}),  # a custom tool, which runs JavaScript
        ("claude", "", "Bash", {"command": "echo $((6 * 7))"}),
    ],
)
def test_an_episode_is_one_branch(engines, tmp_path, monkeypatch, template, program, flags, tool, arguments):
    monkeypatch.setenv("PATH", str(engines / "agents/node_modules/.bin"), prepend=":")
    command = documented(program)
    if flags:
        command = command.replace("--model policy", flags)
    call = hermes(tool, json.dumps(arguments))
    agent = {"command": command, "folder": str(tmp_path), "timeout_s": 60}
    episode, contexts = play(
        chat_for(template), [f"Let me see.\n{call}", call, "It is 42."], agent=agent, context=60_000
    )
    assert "agent_error" not in episode.notes and episode.notes["stdout"] == episode.reply == "It is 42."
    assert ["42" in text for text in results(episode)] == [True, True]
    assert [(call.tool, call.status) for call in episode.calls] == [(tool, "ok")] * 2
    assert len(episode.leaves) == 1 and is_on_record(episode, contexts)
    assert "billing" not in episode.segments[0].text.partition("\n\n")[0]
