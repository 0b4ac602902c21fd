"""Records a release: three small runs, and its public surface.

    PYTHONPATH=RELEASE/src:tests python -m release.record NAME

RELEASE is a checkout of the released commit. Its `routes.json` is copied from the docs. A record is made once, and
never changed.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

from filelock import FileLock
from support import tiny

import strop
from release.surface import surface
from strop.runs.folder import RunFolder

RECORDS = Path(__file__).parent
PLACE = Path("/tmp/strop-release")
"""A run names its files by absolute paths, so a record is opened where it was written."""

KINDS = {
    "full": {"algorithm": {"use": "grpo", "kl_weight": 0.01}},
    "lora": {"model": {"path": "model", "lora": {"rank": 2}}},
    "ppo": {"algorithm": "ppo"},
}
_REWARD = """async def letters(episode):
    return (episode.reply.count("A") + len(episode.calls)) / 4
"""
_TOOL = '''async def peek() -> str:
    """Look."""
    return "B"
'''


@contextlib.contextmanager
def at_its_place(record=None):
    """Yields PLACE with a copy of the record's files, or empty."""
    with FileLock(f"{PLACE}.lock"):
        shutil.rmtree(PLACE, ignore_errors=True)
        shutil.copytree(record / "files", PLACE) if record else PLACE.mkdir()
        try:
            with contextlib.chdir(PLACE):
                yield PLACE
        finally:
            shutil.rmtree(PLACE)


def recipe(kind, steps):
    return {
        "model": "model",
        "data": {"train": "rows.jsonl", "eval": "rows.jsonl"},
        "tools": "tool.py:peek",
        "tool_format": "tags",
        "reward": "reward.py:letters",
        "rollout": {"samples_per_task": 4, "max_turns": 2, "max_tokens_per_turn": 4},
        "train": {"steps": steps, "tasks_per_step": 2, "learning_rate": 0.01, "keep_checkpoints": 1},
        "device": "cpu",
        "output": kind,
    } | KINDS[kind]


def outcome(run):
    """What each stored episode was, as plain values."""
    return [
        [each.step, each.task["prompt"], [list(segment.ids) for segment in each.segments], each.reward]
        for split in ("train", "eval")
        for each in strop.load_episodes(run, split=split)
    ]


def _record(folder):
    expected, metrics = {}, set()
    with at_its_place() as place:
        tiny.save_word_model(place / "model", ["<peek></peek>", "A", "B"], hidden_size=8, intermediate_size=8)
        (place / "rows.jsonl").write_text("".join(json.dumps({"prompt": "AB" * n}) + "\n" for n in (1, 2, 3)))
        (place / "reward.py").write_text(_REWARD)
        (place / "tool.py").write_text(_TOOL)
        for kind in KINDS:
            expected[kind] = {"stored": outcome(strop.train(recipe(kind, 2)))}
        shutil.copytree(place, folder / "files", ignore=shutil.ignore_patterns("__pycache__", ".lock"))
        for kind in KINDS:
            lines = RunFolder(run := strop.train(recipe(kind, 4))).metrics()
            expected[kind] |= {"resumed": outcome(run), "grad_norms": [line["grad_norm"] for line in lines[1:]]}
            metrics |= {f"{kind}: {name}" for line in lines for name in line}
    (folder / "runs.json").write_text(json.dumps(expected) + "\n")
    (folder / "surface.json").write_text(json.dumps(surface() | {"metrics": sorted(metrics)}, indent=1) + "\n")


if __name__ == "__main__":
    (new := RECORDS / sys.argv[1]).mkdir()
    _record(new)
