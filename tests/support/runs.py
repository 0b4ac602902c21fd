"""Reading what a run stored."""

from pathlib import Path

import strop
from strop.runs.folder import RunFolder


def metrics(run):
    return RunFolder(Path(run)).metrics()


def contents(run):
    """All that must not depend on whether a run was interrupted."""
    last = max(Path(run, "checkpoints").iterdir())
    return (
        [list(strop.load_episodes(run, split=split)) for split in ("train", "eval")],
        [
            {name: value for name, value in line.items() if not name.startswith(("time/", "utilization/", "memory/"))}
            for line in metrics(run)
        ],
        {path.relative_to(last): path.read_bytes() for path in last.rglob("*.safetensors")},
    )


def steps(recipe, count, **more):
    return recipe | {"train": recipe["train"] | {"steps": count, **more}}
