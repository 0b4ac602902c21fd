"""LoRA, by peft, on a model's linear layers. Routed experts, which are no such layers, stay as they are."""

from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from strop.errors import InputError, shorten
from strop.models import experts
from strop.models.loading import files
from strop.models.settings import ModelSettings


def adapt(network: Any, settings: ModelSettings, trained: Path | None, seed: int) -> Any:
    """Puts LoRA layers into the network, and returns peft's handle on them."""
    import peft

    lora = settings.lora
    assert lora
    adapted: Any
    if trained:
        adapted = peft.PeftModel.from_pretrained(network, trained, is_trainable=True)
    else:
        trunk = set(files.trunk_of(network).modules())
        linear = [
            name
            for name, layer in network.named_modules()
            if type(layer) in (torch.nn.Linear, Conv1D) and layer in trunk and layer.weight.requires_grad
        ]
        for target in lora.targets or ():
            if not any(name.endswith(f".{target}") for name in linear):
                known = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
                raise InputError(f"model.lora.targets: the model has no linear layer {target!r}. It has: {known}.")
        chosen = [name for name in linear if name.endswith(tuple(f".{each}" for each in lora.targets or ()) or "")]
        config = peft.LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=chosen)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                adapted = peft.get_peft_model(network, config)
            except ValueError as error:
                raise InputError(f"model.lora: {shorten(str(error), 300)} Set `model.lora.targets`.") from None
        if experts.shape_of(network.config):  # peft shortens the names, and on loading takes those for the experts' too
            adapted.peft_config["default"].target_modules = set(chosen)
    adapted.peft_config["default"].base_model_name_or_path = settings.path
    return adapted
