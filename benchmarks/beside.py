"""Times the README's `strop train calculator` on two installs, start to end: python benchmarks/beside.py NEW OLD

NEW and OLD are `strop` commands. They take turns of two seconds, as the contenders of step.py do, and each starts with
an empty cache of compiled programs.
"""

import argparse
import contextlib
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

TURN_S = 2


class Run:
    def __init__(self, command: str, seed: int, folder: Path) -> None:
        self._output, self.seconds = folder / "run", 0.0
        words = [command, "train", "calculator", f"seed={seed}", f"output={self._output}"]
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "compiled")}
        self.process = psutil.Popen(words, env=environment, stderr=subprocess.DEVNULL)
        self.process.suspend()

    def take_turn(self) -> None:
        started = time.monotonic()
        self.process.resume()
        with contextlib.suppress(psutil.TimeoutExpired):
            if status := self.process.wait(TURN_S):
                raise SystemExit(f"{self.process.args} ended with status {status}")
        if self.process.is_running():
            self.process.suspend()
        self.seconds += time.monotonic() - started

    def __str__(self) -> str:
        first, *_, last = map(json.loads, (self._output / "metrics.jsonl").read_text().splitlines())
        return f"{first['eval/reward/mean']:.2f} to {last['eval/reward/mean']:.2f} in {self.seconds:.0f} s"


def compare(commands: list[str], seed: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        new, old = runs = [Run(command, seed, Path(folder, str(number))) for number, command in enumerate(commands)]
        try:
            while running := [run for run in runs if run.process.is_running()]:
                for run in running:
                    run.take_turn()
        finally:
            for run in runs:
                with contextlib.suppress(psutil.NoSuchProcess):
                    run.process.kill()
        print(f"seed {seed}: new {new}; old {old}; ratio {new.seconds / old.seconds:.2f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commands", nargs=2)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    for seed in options.seeds:
        compare(options.commands, seed)
