"""Times whole training steps of strop and of TRL, each in a process of its own, one after the other.

python benchmarks/step.py grouped
"""

import argparse
import contextlib
import importlib
import importlib.metadata
import multiprocessing
import statistics
import tempfile
import time
from dataclasses import dataclass
from typing import Any

import psutil
from workloads import WORKLOADS


@dataclass(frozen=True)
class Result:
    name: str
    times: list[float]
    peak_gb: float
    gflops: tuple[float, float]
    """The machine's speed just before and just after. On a shared machine, it tells whether times are comparable."""

    @property
    def step_s(self) -> float:
        """The median, without the first step if there are more: it pays for the optimizer's state."""
        return statistics.median(self.times[1:] or self.times)


def product_gflops() -> float:
    import torch

    left, right = torch.randn(1024, 1536), torch.randn(1536, 1536)
    started, count = time.perf_counter(), 0
    while time.perf_counter() - started < 2:
        torch.nn.functional.linear(left, right)
        count += 1
    return count * 2 * 1024 * 1536**2 / (time.perf_counter() - started) / 1e9


def _contend(module: str, workload: str, steps: int, settings: dict[str, Any], results: Any) -> None:
    with tempfile.TemporaryDirectory() as folder:
        before = product_gflops()
        times = importlib.import_module(module).step_times(WORKLOADS[workload], steps, folder, **settings)
        results.put((times, (before, product_gflops())))


def measure(name: str, module: str, workload: str, steps: int, **settings: Any) -> Result:
    context = multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    process = context.Process(target=_contend, args=(module, workload, steps, settings, results))
    process.start()
    root, peak = psutil.Process(process.pid), 0
    while process.is_alive():
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(each.memory_info().rss for each in [root, *root.children(recursive=True)]))
        process.join(0.1)
    if process.exitcode:
        raise SystemExit(f"{name} failed")
    times, gflops = results.get()
    return Result(name, times, peak / 1e9, gflops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--steps", type=int, default=2)
    parser.add_argument("--trl-micro-batch", type=int, nargs="*", default=[2, 4], help="TRL runs once with each")
    options = parser.parse_args()
    results = [measure("strop", "with_strop", options.workload, options.steps)]
    for size in options.trl_micro_batch:
        results.append(
            measure(f"TRL, micro-batch {size}", "with_trl", options.workload, options.steps, micro_batch=size)
        )

    print(WORKLOADS[options.workload], f"on {psutil.cpu_count()} cores")
    print(", ".join(f"{name} {importlib.metadata.version(name)}" for name in ("strop", "trl", "torch", "transformers")))
    print(f"{'':22}{'step, s':>9}{'x strop':>9}{'peak, GB':>10}{'GFLOP/s':>11}  every step, s")
    for each in results:
        speed, every = "{:.0f}, {:.0f}".format(*each.gflops), ", ".join(f"{value:.1f}" for value in each.times)
        ratio = each.step_s / results[0].step_s
        print(f"{each.name:22}{each.step_s:9.1f}{ratio:9.2f}{each.peak_gb:10.2f}{speed:>11}  {every}")


if __name__ == "__main__":
    main()
