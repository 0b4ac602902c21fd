"""TorchTitan's FSDP2 plan for a decoder."""

from typing import Any

import torch
from torch import nn
from torchtitan.distributed.fsdp import apply_fsdp_to_decoder, get_fsdp_reshard_after_forward_policy

from strop.errors import InputError
from strop.learning.backends.options import OURS, UNTRIED, because, check_options
from strop.learning.backends.wrapped import WrappedRank
from strop.learning.fsdp import Root
from strop.learning.rank import Job

_WITHHELD = {
    **because(OURS, "model dp_mesh dp_mesh_dims param_dtype reduce_dtype cpu_offload"),
    **because(UNTRIED, "pp_enabled ep_degree edp_mesh edp_mesh_dims enable_symm_mem"),
}


class _Decoder(Root):
    """transformers' model, with its parts under the names that TorchTitan's decoders have."""

    def __init__(self, network: Any, layers: list[nn.Module]) -> None:
        super().__init__([network])
        self.tok_embeddings, self.lm_head = network.get_input_embeddings(), network.get_output_embeddings()
        self.norm = getattr(network.base_model, "norm", None)
        self.layers = nn.ModuleDict({str(number): layer for number, layer in enumerate(layers)})
        self.enable_weight_tying = self.tok_embeddings.weight is self.lm_head.weight


class TorchTitanRank(WrappedRank):
    @classmethod
    def check(cls, job: Job) -> None:
        super().check(job)
        check_options(job, [apply_fsdp_to_decoder], _WITHHELD)
        try:
            policy = job.settings.options.get("reshard_after_forward_policy", "default")
            get_fsdp_reshard_after_forward_policy(policy, False)
        except ValueError as error:
            raise InputError(f"learner.options: {error} It is default, always or never.") from None

    def _wrap(self, network: nn.Module) -> nn.Module:
        model, settings = self._model, self._settings
        decoder, options = _Decoder(network, model.decoder_layers), settings.options
        apply_fsdp_to_decoder(decoder, self._mesh(), model.dtype, torch.float32, False, settings.offload, **options)
        return decoder
