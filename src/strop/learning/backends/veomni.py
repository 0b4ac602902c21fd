"""VeOmni's parallel state and FSDP2 plan."""

import logging
import os
from dataclasses import replace

from torch import nn
from veomni.arguments import MixedPrecisionConfig
from veomni.distributed.parallel_state import init_parallel_state
from veomni.distributed.torch_parallelize import build_parallelize_model

from strop.learning.backends.options import OURS, UNTRIED, because, check_options
from strop.learning.backends.wrapped import WrappedRank
from strop.learning.rank import Job
from strop.models.memory.footprint import Footprint

if "VEOMNI_VERBOSITY" not in os.environ:  # it would print every layer of the model, twice
    logging.getLogger("veomni").setLevel(logging.WARNING)

_WITHHELD = {
    **because(OURS, "model weights_path mixed_precision enable_gradient_checkpointing should_skip_hf_weight_load"),
    **because(UNTRIED, "compile_config muon_expert_zero_comm"),
}


class VeOmniRank(WrappedRank):
    @classmethod
    def check(cls, job: Job) -> None:
        super().check(job)
        check_options(job, [build_parallelize_model], _WITHHELD)

    @classmethod
    def bytes_held(cls, job: Job, footprint: Footprint) -> int:
        """VeOmni keeps frozen weights in fp32 too."""
        frozen = footprint.parameters - footprint.trained
        more = frozen * (4 - footprint.weights // footprint.parameters)
        return super().bytes_held(job, replace(footprint, weights=footprint.weights + more))

    def _wrap(self, network: nn.Module) -> nn.Module:
        model, ranks = self._model, self._world.size
        init_parallel_state(ranks, self._copies, ranks // self._copies, device_type=model.device.type, name=None)
        dtype = str(model.dtype).removeprefix("torch.")
        root: nn.Module = build_parallelize_model(
            network,
            init_device="meta",
            should_skip_hf_weight_load=True,
            mixed_precision=MixedPrecisionConfig(param_dtype=dtype, cast_forward_inputs=False),
            enable_gradient_checkpointing=False,
            enable_fsdp_offload=self._settings.offload,
            fsdp_offload_pin_memory=model.device.type == "cuda",
            **self._settings.options,
        )
        return root
