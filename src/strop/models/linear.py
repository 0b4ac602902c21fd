"""Faster products for sampling on a CPU.

BLAS rearranges the weights in every product, which for the few rows of a decode step costs as much as the arithmetic.
So the sampler keeps a copy that is rearranged once. It exists only while gradients, which are as large, do not.
"""

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 32


class _Linear(nn.Linear):
    packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
            return super().forward(input)
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight.detach(), _TYPICAL_ROWS)
        output: Tensor = torch.ops.mkldnn._linear_pointwise(input, self.packed, self.bias, "none", [], "")
        return output


def pack_for_inference(network: nn.Module) -> None:
    if torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        for layer in network.modules():
            if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
                layer.__class__ = _Linear


def drop_packed(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, _Linear):
            layer.packed = None
