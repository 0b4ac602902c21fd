"""Exports a checkpoint as a plain Hugging Face model folder."""

from pathlib import Path
from typing import Any

import torch

from strop.chat.chat import Chat
from strop.chat.settings import ChatSettings
from strop.durable import atomically
from strop.errors import InputError, RunError
from strop.models.loading import files
from strop.models.vision import processor
from strop.runs.checkpoints import Checkpoint

_PROBE = "Tools help: 12 * 34 = 408, and Oslo is in Norway."


@torch.no_grad()
def export(checkpoint: Checkpoint, folder: Path) -> None:
    """Write the model to a new folder, with LoRA merged, and keep it only if it gives the same outputs when reloaded.

    It is in fp32, since bf16 would round away much of what small updates have taught.
    """
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} is not empty. Choose a new folder.")
    source = str(checkpoint.model)
    tokenizer = files.load_tokenizer(source)
    network = files.load_unmerged(source)
    expected = _probe_logprobs(network, tokenizer)
    with atomically(folder.resolve()) as partial:
        if files.base_of(source):  # it is a LoRA adapter
            network = network.merge_and_unload()
        network.save_pretrained(partial)
        tokenizer.save_pretrained(partial)
        if tokenizer.chat_template:
            files.add_end_ids(partial, Chat(tokenizer, ChatSettings(), None).stop_ids)
        if network.config.model_type in files.WITH_VISION:
            processor.copy_files(source, partial)
        del network
        reloaded = _probe_logprobs(files.load_network(str(partial), torch.float32), files.load_tokenizer(str(partial)))
        if reloaded.shape != expected.shape or not torch.allclose(reloaded, expected, atol=5e-3):
            raise RunError(
                "The exported model did not give the checkpoint's outputs when reloaded, so it was not kept."
            )


def _probe_logprobs(network: Any, tokenizer: Any) -> torch.Tensor:
    logits: torch.Tensor = network(input_ids=torch.tensor([tokenizer.encode(_PROBE)])).logits
    return logits.log_softmax(-1)
