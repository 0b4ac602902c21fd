"""Megatron's GPT model with tree attention, positions by depth, replayed routers, and a head that runs in chunks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core import tensor_parallel as across
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from strop.learning.outputs import Head
from strop.learning.packing import MicroBatch
from strop.models.attention.blocks import Blocks
from strop.models.attention.layout import Branch, Indices
from strop.models.critic import ValueModel
from strop.models.experts import FREE, Routing
from strop.models.model import Model

Score = Callable[[Tensor, Head], Tensor | None]
"""From the last layer's states and the head to the gradient of those states, if gradients are on."""


@dataclass(frozen=True)
class _Pass:
    """It travels as `attention_bias`, which Megatron hands down to every layer's attention as it is."""

    layout: Blocks
    routing: Routing | None
    recompute: bool


class _Attention(nn.Module):
    def __init__(self, window: int | None, scale: float) -> None:
        super().__init__()
        self._window, self._scale = window, scale

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: None, attention_bias: _Pass, **_: Any) -> Tensor:
        attend = attention_bias.layout.at(0)
        return attend(query[:, 0], key[:, 0], value[:, 0], self._window, self._scale).flatten(1)[:, None]


class _Norm(nn.RMSNorm):
    """Without Transformer Engine, Megatron has none for sequence parallelism."""

    def __init__(self, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


class _Layer(TransformerLayer):  # type: ignore[misc]
    def forward(self, hidden_states: Tensor, attention_bias: _Pass, **others: Any) -> Any:
        call: Any = partial(super().forward, attention_bias=attention_bias, **others)
        if attention_bias.routing:
            call = partial(attention_bias.routing.run, self.layer_number - 1, call)
        return checkpoint(call, hidden_states, use_reentrant=False) if attention_bias.recompute else call(hidden_states)


class Network(GPTModel):  # type: ignore[misc]
    """This rank's part of a pipeline stage."""

    def __init__(self, config: Any, model: Model) -> None:
        theirs, self._is_critic = model.network, isinstance(model, ValueModel)
        rotary, ranks = theirs.model.rotary_emb, config.tensor_model_parallel_size
        self._head_rows, self._experts, self._frequencies = theirs.config.vocab_size, model.experts, rotary.inv_freq
        self._padding_id = theirs.get_input_embeddings().padding_idx
        super().__init__(
            config,
            _block(config, model, rotary.attention_scaling**2),
            vocab_size=-(-self._head_rows // ranks) * ranks,
            max_sequence_length=theirs.config.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=theirs.config.tie_word_embeddings and not self._is_critic,
            position_embedding_type="none",
        )
        for router in (layer.mlp.router for layer in self.decoder.layers if hasattr(layer.mlp, "router")):
            router.gating = partial(_scores, router)
        if self.post_process:
            if self._is_critic:
                self.output_layer: Any = nn.Linear(config.hidden_size, 1)
            self.output_layer.forward = self._loss  # it stays a module, since Megatron FSDP gathers weights by hooks

    def forward(self, micro: MicroBatch, recompute: bool, score: Score) -> Tensor:
        """The last stage returns a number that has the loss's gradient, and the others their states."""
        config, device = self.config, next(self.parameters()).device
        slices = config.tensor_model_parallel_size if config.sequence_parallel else 1
        size, padding = len(micro.ids), -len(micro.ids) % slices
        spare = [Branch(np.arange(size, size + padding), padding)] if padding else []
        layout, routing = Blocks([*micro.branches, *spare], device), None
        own = np.split(np.arange(size + padding), slices)[parallel_state.get_tensor_model_parallel_rank() % slices]
        if self._experts and micro.experts is not None:
            forced = np.pad(micro.experts, [(0, padding), (0, 0), (0, 0)], constant_values=FREE)
            routing = Routing(self._experts, torch.from_numpy(forced[own]).to(device))
        ids = torch.from_numpy(np.pad(micro.ids, (0, padding))).to(device)
        angles = layout.positions[:, None] * self._frequencies.to(device, torch.float32)
        hidden: Tensor = self.decoder(
            hidden_states=self._embed(ids, own) if self.pre_process else None,
            attention_mask=None,
            rotary_pos_emb=angles.repeat(1, 2)[:, None, None],
            attention_bias=_Pass(layout, routing, recompute),
        )
        if not self.post_process:
            return hidden
        if config.sequence_parallel:
            hidden = across.gather_from_sequence_parallel_region(hidden, tensor_parallel_output_grad=False)
        return self.output_layer(hidden[:, 0], score)  # type: ignore[no-any-return]

    def _embed(self, ids: Tensor, own: Indices) -> Tensor:
        """As in transformers, the padding token's embedding gets no gradient as an input."""
        states: Tensor = self.embedding(ids[None], None)
        if self._padding_id is None:
            return states
        return torch.where((ids[own] == self._padding_id)[:, None, None], states.detach(), states)

    def _loss(self, hidden: Tensor, score: Score) -> Tensor:
        """The chunks' gradients add up in aliases, so Megatron sees one for each weight in each pass."""
        is_tied = self.share_embeddings_and_output_weights
        weights = [self.shared_embedding_or_output_weight()] if is_tied else list(self.output_layer.parameters())
        head: Any = _values if self._is_critic else partial(_logits, self._head_rows)
        aliases = [each.detach().requires_grad_() for each in weights]
        gradient = score(hidden, partial(head, *aliases))
        if gradient is None:
            return hidden.new_zeros(())
        pairs = zip([hidden, *weights], [gradient, *(each.grad for each in aliases)], strict=True)
        return torch.stack([_WithGradient.apply(*pair) for pair in pairs]).sum()


class _WithGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, gradient: Tensor) -> Tensor:
        context.save_for_backward(gradient)
        return tensor.new_zeros(())

    @staticmethod
    def backward(context: Any, *scale: Tensor) -> tuple[Tensor, None]:
        return context.saved_tensors[0] * scale[0], None


def _scores(router: nn.Linear, states: Tensor) -> Tensor:
    """Megatron 0.16's own product fails with a NameError where Transformer Engine is not installed."""
    return nn.functional.linear(states.float(), router.weight.float())


def _logits(rows: int, weight: Tensor, states: Tensor) -> Tensor:
    own = nn.functional.linear(across.copy_to_tensor_model_parallel_region(states), weight)
    return across.gather_from_tensor_model_parallel_region(own)[:, :rows]  # type: ignore[no-any-return]


def _values(weight: Tensor, bias: Tensor, states: Tensor) -> Tensor:
    return nn.functional.linear(states, weight, bias).float()


def _block(config: Any, model: Model, scale: float) -> Any:
    """`scale` is what a rotary scaling such as YaRN multiplies the scores by."""

    def attention(layer_number: int, **megatrons: Any) -> _Attention:
        return _Attention(*options[layer_number - 1])

    theirs: list[Any] = [layer.self_attn for layer in model.decoder_layers]
    options = [(getattr(each, "sliding_window", None), each.scaling * scale) for each in theirs]
    block = get_gpt_decoder_block_spec(config, use_transformer_engine=False, normalization="RMSNorm")
    block.layer_norm = _Norm
    for layer in block.layer_specs:
        layer.module, parts = _Layer, layer.submodules
        parts.input_layernorm = parts.pre_mlp_layernorm = _Norm
        inner = parts.self_attention.submodules
        inner.core_attention = attention
        if config.qk_layernorm:
            inner.q_layernorm = inner.k_layernorm = _Norm
    return block
