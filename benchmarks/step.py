"""Times whole training steps of strop and of TRL, beside the floor: python benchmarks/step.py grouped

Each contender is a process. On a CPU they take turns of a few seconds with the whole machine, and are stopped in
between; only its own turns count as a contender's time. So a shared machine's changing speed affects all alike.
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import multiprocessing
import statistics
import tempfile
import time
from typing import Any

import psutil
from workloads import WORKLOADS, Span, Workload


def _contend(module: str, workload: Workload, steps: int, settings: dict[str, Any], results: Any) -> None:
    import torch

    with tempfile.TemporaryDirectory() as folder:
        spans = importlib.import_module(module).step_spans(workload, steps, folder, **settings)
    results.put((spans, torch.cuda.max_memory_allocated() if workload.device != "cpu" else None))


class Contender:
    def __init__(self, name: str, turn_s: float, module: str, workload: Workload, steps: int, **settings: Any) -> None:
        self.name, self._turn_s = name, turn_s if workload.device == "cpu" else float("inf")
        context = multiprocessing.get_context("spawn")
        self._results = context.SimpleQueue()
        self._process = context.Process(
            target=_contend, args=(module, workload, steps, settings, self._results), daemon=True
        )
        self._turns: list[Span] = []
        self.times: list[float] = []
        self.peak_bytes = 0

    def take_turn(self) -> None:
        started = time.time()
        if not self._turns:
            self._process.start()
        (process := psutil.Process(self._process.pid)).resume()
        while self._process.is_alive() and time.time() - started < self._turn_s:
            with contextlib.suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                self.peak_bytes = max(self.peak_bytes, sum(each.memory_info().rss for each in family))
            self._process.join(0.2)
        if self._process.is_alive():
            process.suspend()
        self._turns.append((started, time.time()))
        if self._process.exitcode:
            raise SystemExit(f"{self.name} failed")
        if self._process.exitcode == 0:
            spans, on_device = self._results.get()
            self.times, self.peak_bytes = list(map(self._own_time, spans)), on_device or self.peak_bytes

    def kill(self) -> None:
        if self._process.is_alive():
            self._process.kill()

    @property
    def step_s(self) -> float:
        """The median, without the first step if there are more: it pays for compiling and the optimizer's state."""
        return statistics.median(self.times[1:] or self.times)

    def _own_time(self, span: Span) -> float:
        return sum(max(min(span[1], end) - max(span[0], start), 0) for start, end in self._turns)


def compare(workload: Workload, steps: int, micro_batches: list[int], trl_turn_s: float = 3) -> None:
    from floor import Ceilings, floor_s

    everyone = [Contender("strop", 1, "with_strop", workload, steps)]
    everyone += [
        Contender(f"TRL, micro-batch {size}", trl_turn_s, "with_trl", workload, steps, micro_batch=size)
        for size in micro_batches
    ]
    ceilings = Ceilings(workload.device)
    with contextlib.ExitStack() as stack:
        for each in everyone:
            stack.callback(each.kill)
        while running := [each for each in everyone if not each.times]:
            for each in running:
                each.take_turn()
            for _ in range(1 if workload.device == "cpu" else 20):
                ceilings.sample()

    flops, bytes_per_s = statistics.median(ceilings.flops), statistics.median(ceilings.bytes)
    packages = ["strop", "torch", "transformers", *["trl"] * bool(micro_batches)]
    print(workload, f"with {psutil.cpu_count()} cores")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in packages))
    print(
        f"{flops / 1e9:,.0f} GFLOP/s ({min(ceilings.flops) / 1e9:,.0f} to {max(ceilings.flops) / 1e9:,.0f}), "
        f"{bytes_per_s / 1e9:,.0f} GB/s"
    )
    print(f"{'':22}{'step, s':>9}{'x strop':>9}{'peak, GB':>10}{'warm-up, s':>12}")
    for each in everyone:
        warm_up = f"{each.times[0] - each.step_s:12.1f}" if steps > 1 else ""
        print(
            f"{each.name:22}{each.step_s:9.1f}{each.step_s / everyone[0].step_s:9.2f}"
            f"{each.peak_bytes / 1e9:10.2f}{warm_up}"
        )
    floor = floor_s(workload, flops, bytes_per_s)
    print(f"{'floor':22}{floor:9.1f}{floor / everyone[0].step_s:9.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--trl-micro-batch", type=int, nargs="*", default=[2, 4], help="TRL runs once with each")
    options = parser.parse_args()
    # Longer turns for the slower contender, so that all run over about the same stretch of time.
    turn_s = {"grouped": 3, "long-prompt": 7, "long-answer": 1.5}[options.workload]
    compare(WORKLOADS[options.workload], options.steps, options.trl_micro_batch, turn_s)
