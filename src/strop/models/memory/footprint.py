"""The size of a model, in bytes and in arithmetic, worked out without loading it."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from strop.errors import InputError
from strop.models import experts, rope
from strop.models.loading import files
from strop.models.settings import ModelSettings
from strop.models.vision.tower import tower_of
from strop.settings import listed

_STATE_SHAPE = ("num_value_heads", "key_head_dim", "value_head_dim")


@dataclass(frozen=True)
class Footprint:
    """What a model takes, from its configuration alone. Sizes are in bytes."""

    parameters: int
    trained: int
    weights: int
    gradients: int
    optimizer: int
    """Adam's two moments, and the master weights of a model that computes in bf16."""
    layers: int
    logits_per_token: int
    head: int
    """The output embeddings."""
    cache_per_token: int
    state_per_token: int
    """One layer's input."""
    layer_per_token: int
    """What one compiled layer keeps for the backward pass."""
    eager_layer_per_token: int
    """Without the compiler, norms also keep their inputs in fp32."""
    mask_per_pair: int
    """What plain attention's mask takes for a query and a key."""
    is_dense_text: bool
    """Whether its configuration lets its layers be compiled."""
    flops_per_token: int
    flops_per_logits: int
    flops_per_pair: int
    """For a query and one key that it sees."""
    state_per_sequence: int = 0
    """Of its recurrent layers."""

    @classmethod
    def of(cls, config: Any, settings: ModelSettings, dtype: torch.dtype) -> "Footprint":
        try:
            with torch.device("meta"):
                network = files.network_class(config).from_config(config)
        except ValueError:
            raise InputError(f"model: a {config.model_type} model is not a causal language model") from None
        tower = tower_of(network) if config.model_type in files.WITH_VISION else []
        for part in tower if settings.vision.frozen else ():
            part.requires_grad_(False)
        linear = {
            name: each for name, each in files.trunk_of(network).named_modules() if isinstance(each, torch.nn.Linear)
        }
        parameters = sum(each.numel() for each in network.parameters())
        trained = sum(each.numel() for each in network.parameters() if each.requires_grad)
        if lora := settings.lora:
            adapted = [each for name, each in linear.items() if name.endswith(tuple(lora.targets or [""]))]
            trained = lora.rank * sum(sum(each.weight.shape) for each in adapted if each.weight.requires_grad)
            parameters += trained
        size = dtype.itemsize

        config = config.get_text_config()
        width, heads, layers = config.hidden_size, getattr(config, "num_attention_heads", 1), config.num_hidden_layers
        head_size = _largest(config, "head_dim") or width // heads
        key_heads = _largest(config, "num_key_value_heads") or heads
        key_size = key_heads * head_size
        cached = 2 * key_size
        if getattr(config, "kv_lora_rank", None):  # latent attention is cached as each head's keys and values
            cached = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
        inner = _largest(config, "intermediate_size") or 4 * width
        in_tower = {each for part in tower for each in part.modules()}
        used = sum(each.weight.numel() for each in linear.values() if each not in in_tower)
        if shape := experts.shape_of(config):
            inner = shape[1] * (getattr(config, "moe_intermediate_size", None) or inner)
            used += (
                sum(each.numel() for n, each in network.named_parameters() if ".experts." in n) * shape[1] // shape[0]
            )
        inside = 7 * width + 3 * heads * head_size + 2 * cached + 4 * inner
        normed = 2 * width + heads * head_size + key_size
        recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
        state = math.prod(getattr(config, f"linear_{name}", 0) for name in _STATE_SHAPE)
        return cls(
            parameters,
            trained,
            weights=parameters * size,
            gradients=4 * trained,
            optimizer=(8 if dtype == torch.float32 else 12) * trained,
            layers=layers,
            logits_per_token=config.vocab_size,
            head=size * width * config.vocab_size,
            cache_per_token=size * max(layers - recurrent, 1) * cached,
            state_per_token=size * width,
            layer_per_token=size * inside,
            eager_layer_per_token=size * inside + 4 * normed,
            mask_per_pair=8 + (1 + size) * heads // key_heads,
            is_dense_text=not (shape or tower or recurrent or rope.depends_on_length(config)),
            flops_per_token=2 * used,
            flops_per_logits=2 * width * config.vocab_size,
            flops_per_pair=4 * (layers - recurrent) * heads * head_size,
            state_per_sequence=4 * recurrent * state,
        )

    @property
    def training_state(self) -> int:
        """Weights, gradients and optimizer."""
        return self.weights + self.gradients + self.optimizer

    def flops(self, tokens: int, pairs: int, logits: int) -> int:
        """Of a forward pass."""
        return tokens * self.flops_per_token + pairs * self.flops_per_pair + logits * self.flops_per_logits


def _largest(config: Any, name: str) -> int:
    """Some models have another value in each layer."""
    layers = getattr(config, "per_layer_config", None) or [config]
    return max(int(value) for layer in layers for value in listed(getattr(layer, name, None) or 0))
