"""Helpers that read what a run has stored."""

from pathlib import Path

import strop
from strop.runs.folder import RunFolder


def metrics(run):
    return RunFolder(Path(run)).metrics()


def contents(run):
    """Return the episodes, metrics and last weights: all that must not depend on whether a run was interrupted."""
    last = max(Path(run, "checkpoints").iterdir())
    episodes = [list(strop.load_episodes(run, split=split)) for split in ("train", "eval")]
    weights = {path.relative_to(last): path.read_bytes() for path in last.rglob("*.safetensors")}
    return episodes, [_reproducible(line) for line in metrics(run)], weights


def _reproducible(line):
    return {name: value for name, value in line.items() if not name.startswith(("time/", "utilization/", "memory/"))}


def steps(recipe, count, **more):
    """Return the recipe with another number of steps, and any further keys of `train`."""
    return recipe | {"train": recipe["train"] | {"steps": count, **more}}
