"""Decoding on a GPU, in bursts of steps that the host only has to start.

A step is a CUDA graph that feeds its own tokens back in. While the GPU works through a burst, the host handles the
tokens of the steps that are done. The graphs read the weights in place, so they outlive every update.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from strop.models.attention.layout import Indices
from strop.models.attention.paged import PLAN_ROWS, Paged, make_plan
from strop.models.model import Model, policy_logprobs
from strop.sampling.choice import draw
from strop.sampling.sampler import Params

MAX_ROWS = 1024


def bucket(rows: int) -> int:
    """Batches are padded to few sizes, since each has a graph."""
    return max(4, 1 << (rows - 1).bit_length()) if rows <= 64 else -(-rows // 64) * 64


class _Buffers:
    """The inputs and outputs of one graph."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self.integers = torch.zeros(PLAN_ROWS + 2, rows, dtype=torch.int64, device=device)
        self.plan, self.ids, self.seeds = self.integers[:PLAN_ROWS], self.integers[-2], self.integers[-1]
        self.plan[2] = 1  # until it is filled, each row is padding, in a group of its own
        self.temperatures = torch.ones(rows, 1, device=device)
        self.results = torch.zeros(2, rows, dtype=torch.float64, device=device)


class Decoder:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._addresses = torch.zeros(model.layers, 4, dtype=torch.int64, device=model.device)  # 4: rows stay aligned
        self._graphs: dict[int, tuple[_Buffers, Callable[[], Any]]] = {}
        self._pool: Any = None

    def burst(
        self,
        cache: Sequence[tuple[Tensor, Tensor]],
        paths: Sequence[Indices],
        ids: Sequence[int],
        params: Sequence[Params],
        spare: Indices,
    ) -> Iterator[tuple[list[int], list[float]]]:
        """Goes on from each path's next id, a step for each column of `spare` slots. Yields tokens and logprobs."""
        rows, steps = spare.shape
        buffers, replay = self._graph(bucket(rows))
        slots, plan = make_plan(paths, spare)
        table = self._model.tensor(slots)
        self._addresses.copy_(
            torch.tensor([[keys.data_ptr(), values.data_ptr(), table.data_ptr(), 0] for keys, values in cache])
        )
        integers = np.zeros(buffers.integers.shape, dtype=np.int64)
        integers[2] = 1
        integers[:, :rows] = np.vstack([plan, ids, [each.seed for each in params]])
        buffers.integers.copy_(torch.from_numpy(integers))
        buffers.temperatures[:rows, 0] = torch.tensor([each.temperature for each in params])
        results = torch.empty(steps, *buffers.results.shape, dtype=torch.float64, pin_memory=table.is_cuda)
        waits = []
        for result in results:
            replay()
            result.copy_(buffers.results, non_blocking=True)
            waits.append(_mark(table.device))
        for result, wait in zip(results, waits, strict=True):
            wait()
            yield result[0, :rows].long().tolist(), result[1, :rows].tolist()

    def _graph(self, rows: int) -> tuple[_Buffers, Callable[[], Any]]:
        if rows not in self._graphs:
            buffers = _Buffers(rows, self._model.device)
            self._graphs[rows] = buffers, self._record(partial(self._step, buffers))
        return self._graphs[rows]

    def _step(self, buffers: _Buffers) -> None:
        model, lengths, is_greedy = self._model, buffers.plan[0], buffers.temperatures == 0
        logits = model.logits(model.hidden(buffers.ids, Paged(buffers.plan, self._addresses)))
        logprobs = policy_logprobs(logits, model.vocabulary, buffers.temperatures.masked_fill(is_greedy, 1))
        tokens = torch.where(is_greedy[:, 0], logprobs.argmax(1), draw(logprobs.exp(), buffers.seeds, lengths))
        tokens = tokens.clamp(max=model.vocabulary - 1)  # NaN must reach the host's check, not crash the next step
        buffers.results[0].copy_(tokens)
        buffers.results[1].copy_(logprobs.gather(1, tokens[:, None])[:, 0])
        buffers.ids.copy_(tokens)
        lengths += lengths > 0

    def _record(self, step: Callable[[], None]) -> Callable[[], Any]:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(2):  # compiling and tuning cannot happen inside a recording
                step()
        graph = torch.cuda.CUDAGraph()
        self._pool = self._pool or torch.cuda.graph_pool_handle()
        with torch.cuda.graph(graph, self._pool, stream, capture_error_mode="thread_local"):
            step()
        return graph.replay


def _mark(device: torch.device) -> Callable[[], Any]:
    """A function that waits until the device has done all that it was given so far."""
    return torch.cuda.current_stream().record_event().synchronize if device.type == "cuda" else bool
