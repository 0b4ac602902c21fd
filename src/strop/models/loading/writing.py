"""A model's folder from weights that come one at a time, so that it is never whole in memory."""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

_PART_BYTES = 2 * 2**30

Named = Iterable[tuple[str, Tensor]]


def write_model(network: Any, tensors: Named, folder: Path, dtype: torch.dtype, unties: bool) -> None:
    config = copy.deepcopy(network.config)
    ends = network.get_input_embeddings(), network.get_output_embeddings()
    first, last = (next(f"{name}.weight" for name, each in network.named_modules() if each is end) for end in ends)
    unties = unties and config.tie_word_embeddings
    config.dtype, config.tie_word_embeddings = dtype, config.tie_word_embeddings and not unties

    def named() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            yield from [(name, tensor), (last, tensor.clone())] if unties and name == first else [(name, tensor)]
        for prefix, module in network.named_modules():
            for name, buffer in module.named_buffers(prefix, recurse=False):
                if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                    yield name, buffer.cpu()

    write_parts(_as_published(network, named()), folder, "model")
    config.save_pretrained(folder)
    network.generation_config.to_json_file(folder / "generation_config.json")


def _as_published(network: Any, tensors: Named) -> Iterator[tuple[str, Tensor]]:
    """transformers renames and fuses weights as it loads, such as a layer's experts. Servers know the originals."""
    for _, layer in groupby(tensors, lambda item: re.findall(r"^\D*\d*", item[0])):
        for name, tensor in revert_weight_conversion(network, dict(layer)).items():
            is_part = tensor.untyped_storage().nbytes() > tensor.nbytes
            yield name, tensor.clone(memory_format=torch.contiguous_format) if is_part else tensor.contiguous()


def write_parts(tensors: Iterable[tuple[str, Tensor]], folder: Path, stem: str) -> None:
    """As transformers shards a model. Only one part is in memory at a time."""
    files: dict[str, str] = {}
    part: dict[str, Tensor] = {}

    def flush() -> None:
        name = f"{stem}-{len(set(files.values())) + 1:05d}.safetensors"
        save_file(part, folder / name, metadata={"format": "pt"})
        files.update(dict.fromkeys(part, name))
        part.clear()

    folder.mkdir(parents=True, exist_ok=True)
    for name, tensor in tensors:
        if part and sum(each.nbytes for each in (*part.values(), tensor)) > _PART_BYTES:
            flush()
        part[name] = tensor
    if not files:
        save_file(part, folder / f"{stem}.safetensors", metadata={"format": "pt"})
        return
    flush()
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
