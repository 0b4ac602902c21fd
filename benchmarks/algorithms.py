"""Each preset, lag and distillation on the calculator task, as a Markdown table: python benchmarks/algorithms.py FOLDER

Runs go two at a time, with a core each. The same command resumes.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from strop.algorithms.presets import PRESETS

COMMON = ["train.steps=10", "train.keep_checkpoints=1", "eval.max_tasks=60"]
# In a step's first update every ratio is 1, and these would all be GRPO.
TWO_UPDATES = ["train.updates_per_step=2", "train.learning_rate=2e-5"]
ROWS = {
    name: [f"algorithm={name}", *TWO_UPDATES * ("loss" in preset)]
    for name, preset in PRESETS.items()
    if name not in ("sft", "distill")
} | {f"grpo, max_lag {lag}": [f"rollout.max_lag={lag}"] for lag in (1, 4)}


def train(folder: Path, name: str, overrides: list[str]) -> str:
    run = folder / name.replace(", ", "-").replace(" ", "")
    if not (row := run.with_suffix(".row")).exists():
        command = [sys.executable, "-m", "strop", "train", "calculator", f"output={run}", *COMMON, *overrides]
        with run.with_suffix(".log").open("a") as log:
            subprocess.run(command, stderr=log, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
        before, *steps = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        episodes, lag = sum(line["episodes"] for line in steps), max(line["lag/max"] for line in steps)
        accuracies = f"{before['eval/reward/mean']:.2f} | {steps[-1]['eval/reward/mean']:.2f}"
        row.write_text(f"| {name} | {accuracies} | {episodes} | {lag} |")
        if name != "grpo":  # the teacher
            shutil.rmtree(run / "checkpoints")
    return row.read_text()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    print("| Algorithm | Before | After | Episodes | Oldest token, in steps |\n|---|---|---|---|---|")
    with ThreadPoolExecutor(2) as pool:
        rows = [pool.submit(train, folder, name, overrides) for name, overrides in ROWS.items()]
        rows[0].result()
        rows.append(pool.submit(train, folder, "distill", ["algorithm=distill", f"algorithm.teacher={folder}/grpo"]))
        for row in rows:
            print(row.result(), flush=True)
