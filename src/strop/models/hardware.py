"""Chooses the device and the dtype, and estimates what a model needs of them."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM

from strop.errors import InputError
from strop.models.settings import ModelSettings


def choose_device(name: str) -> torch.device:
    device = torch.device(name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"device: torch sees {torch.cuda.device_count()} GPUs, so {name} is not there. Use `auto`.")
    return device


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    # On most CPUs, bf16 products are several times slower than fp32.
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and fast) else torch.float32


def total_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes, worked out from a model's configuration alone."""

    cache_per_token: int
    activations_per_token: int
    recomputed_per_token: int
    """Activations under checkpointing: each layer's input, and the inside of one layer."""

    @classmethod
    def of(cls, config: Any, dtype: torch.dtype) -> "Footprint":
        config = config.get_text_config()
        width, heads = config.hidden_size, config.num_attention_heads
        head_size = getattr(config, "head_dim", None) or width // heads
        key_size = (getattr(config, "num_key_value_heads", None) or heads) * head_size
        inner = getattr(config, "intermediate_size", None) or 4 * width
        layers, size = config.num_hidden_layers, dtype.itemsize
        inside = 7 * width + 3 * heads * head_size + 4 * key_size + 4 * inner
        return cls(size * layers * 2 * key_size, size * layers * inside, size * (layers * width + inside))


def count_parameters(config: Any, settings: ModelSettings) -> tuple[int, int]:
    """How many parameters the model has, and how many of them are trained."""
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(config)
    total = sum(each.numel() for each in network.parameters())
    if not (lora := settings.lora):
        return total, total
    adapted = [
        layer.in_features + layer.out_features
        for name, layer in network.base_model.named_modules()
        if isinstance(layer, torch.nn.Linear) and (not lora.targets or name.endswith(tuple(lora.targets)))
    ]
    return total + lora.rank * sum(adapted), lora.rank * sum(adapted)
