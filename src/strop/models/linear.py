"""A faster product for the few rows of a decode step on a CPU."""

import torch
from torch import Tensor, nn

# With the weights as the left operand, BLAS streams them once instead of repacking them: up to twice as fast here.
_FEW_ROWS = range(2, 65)


class _Linear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        if torch.is_grad_enabled() or input.numel() // self.in_features not in _FEW_ROWS:
            return super().forward(input)
        output = (self.weight @ input.reshape(-1, self.in_features).T).T.contiguous()
        return (output if self.bias is None else output.add_(self.bias)).view(*input.shape[:-1], -1)


def speed_up_decoding(network: nn.Module) -> None:
    for layer in network.modules():
        if type(layer) is nn.Linear and layer.weight.device.type == "cpu":
            layer.__class__ = _Linear
