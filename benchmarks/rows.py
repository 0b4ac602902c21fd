"""Measures what many rows and large rows cost: python benchmarks/rows.py

It checks 200,000 short rows with SmolLM2's template, first afresh and then as a resume does. Then it takes one step of
640 episodes with a tiny model, on a small row and on one of 5 MB.
"""

import json
import multiprocessing
import random
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import strop
from strop.config.resolve import resolve
from strop.runs.folder import RunFolder
from strop.runtime.record import record_start

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import tiny


def many_rows(folder: Path) -> None:
    rows = ({"prompt": f"What is {number} times 17?", "answer": str(17 * number)} for number in range(200_000))
    (folder / "many.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recipe = strop.Recipe(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data={"train": folder / "many.jsonl"},
        tools="calculator",
        tool_format="tags",
        reward="math",
    )
    run = RunFolder(folder / "many")
    for start in ("afresh", "on a resume"):
        started = time.perf_counter()
        plan = resolve(recipe, "train", run)
        print(f"200,000 rows, {start}: {time.perf_counter() - started:.1f} s")
        record_start(run, plan, 0)


def step_with_a_row(folder: Path, field_bytes: int) -> str:
    row = {"prompt": "Say 1", "document": random.Random(0).randbytes(field_bytes // 2).hex()}
    recipe = {
        "model": str(folder / "model"),
        "data": {"train": [row]},
        "reward": lambda episode: len(episode.reply),
        "rollout": {"samples_per_task": 8, "max_tokens_per_turn": 4},
        "train": {"steps": 1, "tasks_per_step": 80},
        "output": str(folder / f"run-{field_bytes}"),
    }
    [stored] = (strop.train(recipe) / "episodes").iterdir()
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    stored_mb = stored.stat().st_size / 1e6
    return f"640 episodes of a row of {field_bytes:,} bytes: {peak_mb:.0f} MB at most, {stored_mb:.1f} MB stored"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        tiny.save("llama", Path(scratch, "model"))
        for size in (100, 5_000_000):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(process.submit(step_with_a_row, Path(scratch), size).result())
        many_rows(Path(scratch))
