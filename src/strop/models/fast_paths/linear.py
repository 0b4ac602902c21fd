"""Faster products on a CPU, in fp32.

BLAS rearranges the weights in every product, which for the few rows of a decode step costs as much as the arithmetic.
`cpu_kernels` avoids that. Without it, the sampler keeps a copy that is rearranged once, and that exists only while
gradients, which are as large, do not.

Autograd makes each weight's gradient in new memory, and then adds it to the earlier ones. For the head that is its
whole matrix for every chunk. Here the product itself adds to `.grad`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from strop.models.fast_paths import cpu_kernels
from strop.models.fast_paths.switches import FastPaths
from strop.models.memory.activations import once
from strop.models.memory.slabs import Slabs

_TYPICAL_ROWS = 32
_activations, _gradients = Slabs(), Slabs()


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        context.save_for_backward(input if weight.requires_grad else None)

        def multiply() -> list[Tensor]:
            output = _activations.empty(*input.shape[:-1], len(weight))
            torch.mm(input.reshape(-1, weight.shape[1]), weight.T, out=output.view(-1, len(weight)))
            return [output if bias is None else output.add_(bias)]

        return once(multiply)[0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        weight, [input], [gradient] = context.weight, context.saved_tensors, gradients
        rows = gradient.reshape(-1, len(weight))
        of_input, of_weight, of_bias = context.needs_input_grad
        if of_weight and weight.grad is None:
            weight.grad = torch.mm(rows.T, input.reshape(len(rows), -1), out=_gradients.empty(*weight.shape))
        elif of_weight:
            weight.grad.addmm_(rows.T, input.reshape(len(rows), -1))
        return gradient @ weight if of_input else None, None, rows.sum(0) if of_bias else None


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        context.ids, context.weight, context.padding_id = ids.flatten(), weight, padding_id
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[None, None, None]:
        ids, weight = context.ids, context.weight
        rows = gradients[0].reshape(len(ids), -1)
        if context.padding_id is not None:  # torch never trains that one
            rows = rows * (ids != context.padding_id)[:, None]
        if weight.grad is None:
            weight.grad = _gradients.empty(*weight.shape).zero_()
        weight.grad.index_add_(0, ids, rows)
        return None, None, None


class _Linear(nn.Linear):
    fast: FastPaths
    packed: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        if "cpu_kernels" in self.fast and torch.is_inference_mode_enabled():
            return self._with_kernels(input)
        if "cpu_products" not in self.fast:
            return super().forward(input)
        if not torch.is_inference_mode_enabled():
            return _Product.apply(input, self.weight, self.bias)  # type: ignore[no-any-return]
        if self.packed is None:
            self.packed = torch.ops.mkldnn._reorder_linear_weight(self.weight.detach(), _TYPICAL_ROWS)
        output: Tensor = torch.ops.mkldnn._linear_pointwise.default(input, self.packed, self.bias, "none", [], "")
        return output

    def _with_kernels(self, input: Tensor) -> Tensor:
        weight, bias = self.weight, self.bias
        has_few_rows = input.numel() <= cpu_kernels.MAX_ROWS * self.in_features
        fits = self.out_features >= cpu_kernels.LEAST_OUTPUTS and input.shape[-1] == self.in_features
        if not (has_few_rows and fits and weight.is_contiguous() and input.dtype == weight.dtype == torch.float32):
            return super().forward(input)
        output = cpu_kernels.product(input, weight)
        return output if bias is None else output.add_(bias)


class _Embedding(nn.Embedding):
    fast: FastPaths

    def forward(self, input: Tensor) -> Tensor:
        if "cpu_products" not in self.fast:
            return super().forward(input)
        return _Lookup.apply(input, self.weight, self.padding_idx)  # type: ignore[no-any-return]


def has_cpu_products() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def use_cpu_products(network: nn.Module, fast: FastPaths) -> None:
    """Its linear layers and embeddings take them for as long as `fast` has them on."""
    kinds = {nn.Linear: _Linear, nn.Embedding: _Embedding}
    for layer in network.modules():
        if kind := kinds.get(type(layer)):
            layer.__class__, vars(layer)["fast"] = kind, fast


def drop_packed(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, _Linear):
            layer.packed = None
