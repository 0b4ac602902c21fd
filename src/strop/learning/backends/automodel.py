"""NeMo Automodel's device mesh and parallelizer: FSDP2, and its plans for tensor parallelism."""

from nemo_automodel.components.distributed.config import DistributedSetup, FSDP2Config
from nemo_automodel.components.distributed.mesh import ParallelismSizes
from nemo_automodel.components.distributed.model_parallelizer import parallelize_model
from nemo_automodel.components.distributed.tp_replicas import synchronize_tp_replica_gradients
from torch import nn

from strop.errors import InputError
from strop.learning.backends.options import OURS, UNTRIED, because, check_options, options_for
from strop.learning.backends.wrapped import WrappedRank
from strop.learning.learner import LearnerSettings
from strop.learning.rank import Job

_WITHHELD = {
    **because(OURS, "mp_policy offload_policy autocast_dtype dp_size dp_replicate_size"),
    **because(OURS, "activation_checkpointing activation_checkpointing_scope patch_is_packed_sequence"),
    **because(UNTRIED, "pp_size cp_size ep_size sequence_parallel tp_plan enable_async_tensor_parallel enable_compile"),
    **because("only Automodel's own training loop reads it", "defer_fsdp_grad_sync multimodal"),
}
_WITH_PLANS = ("llama", "qwen2", "qwen3")


class AutomodelRank(WrappedRank):
    @classmethod
    def check(cls, job: Job) -> None:
        super().check(job)
        check_options(job, [FSDP2Config, ParallelismSizes], _WITHHELD)
        settings, size = job.settings, job.settings.options.get("tp_size", 1)
        if settings.shard_ranks == size < job.ranks:
            raise InputError(f"learner: automodel needs learner.shard_ranks to be more than tp_size, which is {size}")
        if size == 1:
            return
        if job.config.model_type not in _WITH_PLANS:
            raise InputError(f"learner.options.tp_size is for these kinds of model: {', '.join(_WITH_PLANS)}")
        if job.model.lora or settings.max_context_ranks > 1:
            raise InputError("learner.options.tp_size goes with neither model.lora nor learner.max_context_ranks")
        ranks, heads = settings.shard_ranks or job.ranks, job.config.num_key_value_heads
        if size < 1 or ranks % size or heads % size:
            raise InputError(f"learner.options.tp_size must divide a copy's {ranks} ranks and the {heads} key heads")

    @classmethod
    def takes_fast_paths(cls, settings: LearnerSettings) -> bool:
        return bool(settings.options.get("tp_size", 1) == 1)

    def _wrap(self, network: nn.Module) -> nn.Module:
        options, offload = self._settings.options, self._offload if self._settings.offload else None
        config = FSDP2Config(mp_policy=self._precision, offload_policy=offload, **options_for(FSDP2Config, options))
        sizes = ParallelismSizes(dp_replicate_size=self._copies, **options_for(ParallelismSizes, options))
        self._seat //= sizes.tp_size  # the mesh's innermost dimension
        self._context = DistributedSetup.build(config, sizes, world_size=self._world.size).mesh_context
        root: nn.Module = parallelize_model(network, self._context)
        return root

    def step(self, learning_rate: float) -> float:
        # Each rank has the gradient of a query's or a key's norm for its own heads only.
        synchronize_tp_replica_gradients([self._root], self._context.device_mesh)
        return super().step(learning_rate)
