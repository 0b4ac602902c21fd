"""Chooses the device and the dtype, and works out what a model needs of them."""

import ctypes
import functools
import math
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from strop.errors import InputError
from strop.models import experts, files
from strop.models.settings import ModelSettings
from strop.models.vision import tower_of
from strop.settings import listed

_STATE_SHAPE = ("num_value_heads", "key_head_dim", "value_head_dim")


def choose_device(name: str) -> torch.device:
    if name == "cpu":
        return torch.device(name)
    found, (kind, _, index) = torch.accelerator.current_accelerator(check_available=True), name.partition(":")
    count = torch.accelerator.device_count() if found and kind in ("auto", found.type) else 0
    if found and int(index or 0) < count:
        return torch.device(found.type, int(index or 0))
    if name != "auto":
        what = "GPUs" if kind == "cuda" else f"{kind} devices"
        raise InputError(f"device: torch sees {count} {what}, so {name} is not there. Use `auto`.")
    return torch.device("cpu")


def choose_dtype(name: str, device: torch.device) -> torch.dtype:
    # On most CPUs, bf16 products are several times slower than fp32.
    fast = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if name == "bfloat16" or (name == "auto" and fast) else torch.float32


def has_fast_kernels(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def available_memory(device: torch.device) -> int:
    """On a CPU it is all memory, so that budgets, and with them rounding, are the same in every run."""
    if device.type == "cpu":
        files = map(Path, ["/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"])  # a container's
        limits = [int(text) for file in files if file.is_file() and (text := file.read_text().strip()).isdecimal()]
        return min([int(psutil.virtual_memory().total), *limits])
    if device.type == "mps":  # it shares the main memory
        return int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    own = torch.get_device_module(device)
    return int(own.mem_get_info(device)[0] + own.memory_reserved(device) - own.memory_allocated(device))


def return_freed_memory() -> None:
    """glibc keeps what is freed, in pieces that the next phase's tensors may not fit."""
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@functools.cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The speed of a large matrix product: the best of a few."""
    size, times = 1024 if device.type == "cpu" else 8192, []
    matrix = torch.rand(size, size, generator=torch.Generator()).to(device, dtype)
    for _ in range(5):
        synchronize(device)
        started = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)
        synchronize(device)
        times.append(time.perf_counter() - started)
    return 2 * size**3 / min(times)


@dataclass(frozen=True)
class Footprint:
    """What a model takes, from its configuration alone. Sizes are in bytes."""

    parameters: int
    trained: int
    weights: int
    optimizer: int
    """With the gradients and the master weights."""
    cache_per_token: int
    activations_per_token: int
    recomputed_per_token: int
    """Activations under checkpointing: each layer's input, and the inside of one layer."""
    memory: int
    """The device's, before any model is on it."""
    on_cpu: bool
    flops_per_token: int
    flops_per_logits: int
    flops_per_pair: int
    """For a query and one key that it sees."""
    state_per_sequence: int = 0
    """Of its recurrent layers."""
    other_models: int = 0
    """What a reference, a critic and teachers take of the same device."""

    @classmethod
    def of(cls, config: Any, settings: ModelSettings, device: torch.device) -> "Footprint":
        """To be called before the model is on its device."""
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
        size = choose_dtype(settings.dtype, device).itemsize
        weights, optimizer = parameters * size, trained * (12 if lora or size == 4 else 16)

        config = config.get_text_config()
        width, heads, layers = config.hidden_size, getattr(config, "num_attention_heads", 1), config.num_hidden_layers
        head_size = _largest(config, "head_dim") or width // heads
        key_size = (_largest(config, "num_key_value_heads") or heads) * head_size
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
        recurrent = (getattr(config, "layer_types", None) or []).count("linear_attention")
        state = math.prod(getattr(config, f"linear_{name}", 0) for name in _STATE_SHAPE)
        return cls(
            parameters,
            trained,
            weights,
            optimizer,
            cache_per_token=size * max(layers - recurrent, 1) * cached,
            activations_per_token=size * layers * inside,
            recomputed_per_token=size * (layers * width + inside),
            memory=available_memory(device),
            on_cpu=device.type == "cpu",
            flops_per_token=2 * used,
            flops_per_logits=2 * width * config.vocab_size,
            flops_per_pair=4 * (layers - recurrent) * heads * head_size,
            state_per_sequence=4 * recurrent * state,
        )

    @property
    def working(self) -> int:
        """What is left for the sampler's cache or the learner's activations, which take turns."""
        free = self.memory - self.weights - self.optimizer - self.other_models
        return self.memory // 4 if self.on_cpu else int(max(0.7 * free, self.memory / 10))

    def flops(self, tokens: int, pairs: int, logits: int) -> int:
        """Of a forward pass."""
        return tokens * self.flops_per_token + pairs * self.flops_per_pair + logits * self.flops_per_logits


def _largest(config: Any, name: str) -> int:
    """Some models have another value in each layer."""
    layers = getattr(config, "per_layer_config", None) or [config]
    return max(int(value) for layer in layers for value in listed(getattr(layer, name, None) or 0))
