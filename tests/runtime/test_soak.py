"""A long run in which the user's code leaks, and its workers are killed at random."""

import contextlib
import random
import subprocess
import sys
import time

import psutil
import pytest
import yaml
from support.processes import is_gone
from support.runs import steps

import strop

CODE = """
import subprocess
kept = []

def double(number: int) -> int:
    kept.append(bytearray(3 * 2**20))
    if len(kept) == 1:
        subprocess.Popen(["sleep", "3600"], start_new_session=True)
    return 2 * number

async def agent(task, policy):
    await policy.chat(policy.prompt)
    call = {"function": {"name": "double", "arguments": {"number": int(task["answer"])}}}
    await policy.run_tools({"role": "assistant", "tool_calls": [call]})

def reward(episode):
    kept.append(bytearray(3 * 2**20))
    is_right = episode.messages[-1]["content"] == str(2 * int(episode.task["answer"]))
    return is_right + len(episode.reply) / 100
"""


@pytest.mark.slow
def test_every_reward_is_right_and_no_process_is_left(recipe, tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    recipe = steps(recipe, 300, checkpoint_every_steps=100) | {
        "agent": "code.py:agent",
        "tool_format": "tags",
        "tools": [{"use": "code.py:double", "max_memory_mb": 100}],
        "reward": {"use": "code.py:reward", "max_memory_mb": 100},
    }
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    chance, seen, kills = random.Random(0), set(), 0
    with subprocess.Popen([sys.executable, "-m", "strop", "train", str(tmp_path / "recipe.yaml")]) as process:
        trainer = psutil.Process(process.pid)
        while process.poll() is None:
            time.sleep(chance.uniform(0, 1.5))
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):
                seen.update(child.pid for child in trainer.children(recursive=True))
                guards = [child for child in trainer.children() if "guard.py" in " ".join(child.cmdline())]
                chance.choice([worker for guard in guards for worker in guard.children()]).kill()
                kills += 1
    episodes = list(strop.load_episodes(tmp_path / "run"))
    print(f"\n{len(episodes)} episodes, {kills} kills, {len(seen)} processes")
    assert process.returncode == 0 and len(episodes) == 3600 and kills
    assert [episode.reward for episode in episodes] == [1 + len(episode.reply) / 100 for episode in episodes]
    assert all(map(is_gone, seen))
