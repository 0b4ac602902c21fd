"""The least time that a step can take on this machine, from its arithmetic and from the bytes that decoding reads."""

import time
from dataclasses import dataclass, field

import torch
from workloads import Workload

from strop.models.fast_paths.matmul import matmul
from strop.models.hardware import choose_device, synchronize
from strop.models.loading.files import load_config
from strop.models.memory.cards import Card
from strop.models.memory.footprint import Footprint
from strop.models.settings import ModelSettings


@dataclass
class Ceilings:
    """Each call of `sample` measures a large matrix product, by the faster of torch's libraries, and a large read."""

    device_name: str
    flops: list[float] = field(default_factory=list)
    bytes: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.device = choose_device(self.device_name)
        dtype, size = Card.of(self.device).dtype_for("auto"), 1536 if self.device.type == "cpu" else 8192
        self._matrix = torch.randn(size, size, dtype=dtype, device=self.device)
        self._memory = torch.ones(size * 2**16, dtype=dtype, device=self.device)

    def sample(self) -> None:
        for rates, amount, work in (
            (self.flops, 2 * len(self._matrix) ** 3, lambda: matmul(self._matrix, self._matrix.T)),
            (self.bytes, self._memory.nbytes, self._memory.sum),
        ):
            synchronize(self.device)
            started = time.perf_counter()
            work()
            synchronize(self.device)
            rates.append(amount / (time.perf_counter() - started))


def floor_s(workload: Workload, flops_per_s: float, bytes_per_s: float) -> float:
    """Every distinct token is computed once to sample, and then forward and backward to train."""
    dtype = Card.of(choose_device(workload.device)).dtype_for("auto")
    size = Footprint.of(load_config(workload.model), ModelSettings(path=workload.model), dtype)
    prompt, common, rows = workload.prompt_tokens, workload.common_tokens, workload.tasks * workload.samples_per_task
    prompt_tokens = common + workload.tasks * (prompt - common)
    prompt_pairs = (common**2 + workload.tasks * (prompt**2 - common**2)) // 2
    prefill = size.flops(prompt_tokens, prompt_pairs, workload.tasks)
    decodes = [size.flops(rows, rows * (prompt + step), rows) for step in range(1, workload.new_tokens)]
    reads = [
        size.weights + (prompt_tokens + rows * step) * size.cache_per_token for step in range(1, workload.new_tokens)
    ]
    decoding = sum(max(flops / flops_per_s, read / bytes_per_s) for flops, read in zip(decodes, reads, strict=True))
    return decoding + (4 * prefill + 3 * sum(decodes)) / flops_per_s
