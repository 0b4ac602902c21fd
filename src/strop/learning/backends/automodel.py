"""The `automodel` back end: NeMo Automodel's device mesh and parallelizer, for FSDP2 and tensor parallelism."""

from dataclasses import replace

from nemo_automodel.components.distributed.config import DistributedSetup, FSDP2Config
from nemo_automodel.components.distributed.mesh import ParallelismSizes
from nemo_automodel.components.distributed.model_parallelizer import parallelize_model
from nemo_automodel.components.distributed.tp_replicas import synchronize_tp_replica_gradients

from strop.errors import InputError
from strop.learning.backend import Job, RankContext
from strop.learning.backends.external_plans import check_ranks_and_model, wrap_on_meta_device
from strop.learning.backends.options import SET_BY_STROP, UNTRIED, because, check_options, options_for
from strop.learning.fsdp import Fsdp2Backend
from strop.learning.sharding_plan import ShardingPlan, WrappedModel, copies, offload_policy, precision_policy

_REFUSED = {
    **because(SET_BY_STROP, "mp_policy offload_policy autocast_dtype dp_size dp_replicate_size"),
    **because(SET_BY_STROP, "activation_checkpointing activation_checkpointing_scope patch_is_packed_sequence"),
    **because(UNTRIED, "pp_size cp_size ep_size sequence_parallel tp_plan enable_async_tensor_parallel enable_compile"),
    **because("only Automodel's own training loop reads it", "defer_fsdp_grad_sync multimodal"),
}
_TENSOR_PARALLEL_MODELS = ("llama", "qwen2", "qwen3")


def _check(job: Job) -> None:
    check_ranks_and_model(job)
    check_options(job, [FSDP2Config, ParallelismSizes], _REFUSED)
    settings = job.settings
    tp_size = settings.options.get("tp_size", 1)
    if settings.shard_ranks == tp_size < job.ranks:
        raise InputError(f"learner: automodel needs learner.shard_ranks to be more than tp_size, which is {tp_size}")
    if tp_size == 1:
        return
    if job.config.model_type not in _TENSOR_PARALLEL_MODELS:
        raise InputError(f"learner.options.tp_size is for these kinds of model: {', '.join(_TENSOR_PARALLEL_MODELS)}")
    if job.model.lora or settings.max_context_ranks > 1:
        raise InputError("learner.options.tp_size goes with neither model.lora nor learner.max_context_ranks")
    ranks = settings.shard_ranks or job.ranks
    heads = job.config.num_key_value_heads
    if tp_size < 1 or ranks % tp_size or heads % tp_size:
        raise InputError(f"learner.options.tp_size must divide a copy's {ranks} ranks and the {heads} key heads")


def _wrap(context: RankContext) -> WrappedModel:
    options = context.settings.options
    config = FSDP2Config(
        mp_policy=precision_policy(context.model),
        offload_policy=offload_policy(context) if context.settings.offload else None,
        **options_for(FSDP2Config, options),
    )
    sizes = ParallelismSizes(dp_replicate_size=copies(context), **options_for(ParallelismSizes, options))
    meshes = DistributedSetup.build(config, sizes, world_size=context.world.size).mesh_context
    wrapped = wrap_on_meta_device(context, lambda network: parallelize_model(network, meshes))

    def sum_norm_gradients() -> None:
        """Under tensor parallelism, each rank has the gradient of a query's or a key's norm for its own heads only."""
        synchronize_tp_replica_gradients([wrapped.root], meshes.device_mesh)

    return replace(wrapped, before_step=sum_norm_gradients)


BACKEND = Fsdp2Backend(ShardingPlan(_check, _wrap, tensor_parallel_option="tp_size"))
