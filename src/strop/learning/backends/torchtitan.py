"""The `torchtitan` back end: TorchTitan's FSDP2 plan for a decoder."""

from typing import Any

import torch
from torch import nn
from torchtitan.distributed.fsdp import apply_fsdp_to_decoder, get_fsdp_reshard_after_forward_policy

from strop.errors import InputError
from strop.learning.backend import Job, RankContext
from strop.learning.backends.external_plans import check_ranks_and_model, wrap_on_meta_device
from strop.learning.backends.options import SET_BY_STROP, UNTRIED, because, check_options
from strop.learning.fsdp import Fsdp2Backend
from strop.learning.sharding_plan import Root, ShardingPlan, WrappedModel, device_mesh

_REFUSED = {
    **because(SET_BY_STROP, "model dp_mesh dp_mesh_dims param_dtype reduce_dtype cpu_offload"),
    **because(UNTRIED, "pp_enabled ep_degree edp_mesh edp_mesh_dims enable_symm_mem"),
}


class _Decoder(Root):
    """transformers' model, with its parts under the names that TorchTitan's decoders have."""

    def __init__(self, network: Any, layers: list[nn.Module]) -> None:
        super().__init__([network])
        self.tok_embeddings = network.get_input_embeddings()
        self.lm_head = network.get_output_embeddings()
        self.norm = getattr(network.base_model, "norm", None)
        self.layers = nn.ModuleDict({str(number): layer for number, layer in enumerate(layers)})
        self.enable_weight_tying = self.tok_embeddings.weight is self.lm_head.weight


def _check(job: Job) -> None:
    check_ranks_and_model(job)
    check_options(job, [apply_fsdp_to_decoder], _REFUSED)
    policy = job.settings.options.get("reshard_after_forward_policy", "default")
    try:
        get_fsdp_reshard_after_forward_policy(policy, False)
    except ValueError as error:
        raise InputError(f"learner.options: {error} It is default, always or never.") from None


def _wrap(context: RankContext) -> WrappedModel:
    def parallelize(network: nn.Module) -> nn.Module:
        decoder = _Decoder(network, context.model.decoder_layers)
        apply_fsdp_to_decoder(
            decoder,
            device_mesh(context),
            param_dtype=context.model.dtype,
            reduce_dtype=torch.float32,
            pp_enabled=False,
            cpu_offload=context.settings.offload,
            **context.settings.options,
        )
        return decoder

    return wrap_on_meta_device(context, parallelize)


BACKEND = Fsdp2Backend(ShardingPlan(_check, _wrap))
