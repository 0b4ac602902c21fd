"""The log-probability of given tokens without the compiler, in no more memory than their logits already take."""

from typing import Any

import torch
from torch import Tensor

from strop.models.model import policy_logprobs

_BLOCK_LOGITS_ON_CPU, _BLOCK_LOGITS = 2**18, 2**24


class PickedLogprobs(torch.autograd.Function):
    """It works through the rows in blocks, which on a CPU stay in its cache.

    `readers` has an entry for each use of these logits whose backward pass is still to come. The last one writes its
    gradient over them.
    """

    @staticmethod
    def forward(
        context: Any, logits: Tensor, targets: Tensor, vocabulary: int, temperature: float, readers: list[None]
    ) -> Tensor:
        context.inputs = logits.detach(), targets, vocabulary, temperature, readers
        readers.append(None)
        picked = [
            policy_logprobs(logits[rows], vocabulary, temperature).gather(1, targets[rows, None])[:, 0]
            for rows in _blocks(logits)
        ]
        return torch.cat(picked)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits, targets, vocabulary, temperature, readers = context.inputs
        del context.inputs
        readers.pop()
        result, scales = torch.empty_like(logits) if readers else logits.data, gradients[0][:, None] / temperature
        for rows in _blocks(logits):
            block = policy_logprobs(logits[rows], vocabulary, temperature).exp_().mul_(-scales[rows])
            result[rows, :vocabulary] = block.scatter_add_(1, targets[rows, None], scales[rows])
        result[:, vocabulary:] = 0
        return result, None, None, None, None


def _blocks(logits: Tensor) -> list[slice]:
    rows = max((_BLOCK_LOGITS_ON_CPU if logits.is_cpu else _BLOCK_LOGITS) // logits.shape[1], 4)
    return [slice(start, start + rows) for start in range(0, len(logits), rows)]
