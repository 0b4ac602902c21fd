"""Megatron's three configurations, from transformers' and from the recipe. An option goes to all that have it."""

from collections.abc import Mapping
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from strop.backends.options import OURS, UNTRIED, because, check_options, options_for
from strop.errors import InputError
from strop.learning.optimizer import Adam
from strop.learning.rank import Job
from strop.models import experts, rope

_KINDS = ("llama", "qwen2", "qwen3", "qwen3_moe")
_WITHHELD = {
    **because(OURS, "lr min_lr decoupled_lr decoupled_min_lr optimizer fp16 loss_scale perform_initialization"),
    **because("set learner.activation_checkpointing", "recompute_granularity recompute_method recompute_num_layers"),
    **because("set learner.activation_checkpointing", "recompute_modules moe_layer_recompute"),
    **because("strop's own attention runs", "attention_backend window_size softmax_scale softmax_type"),
    **because(
        "the gradient would depend on how a batch is split",
        "moe_aux_loss_coeff moe_z_loss_coeff moe_expert_capacity_factor moe_input_jitter_eps moe_token_dropping "
        "moe_router_enable_expert_bias moe_router_force_load_balancing average_in_collective",
    ),
    **because(
        UNTRIED,
        "context_parallel_size virtual_pipeline_model_parallel_size pipeline_model_parallel_layout mtp_num_layers "
        "overlap_grad_reduce overlap_param_gather optimizer_cpu_offload use_precision_aware_optimizer "
        "init_model_with_meta_device megatron_fsdp_version",
    ),
    **because(
        "it needs Transformer Engine, whose layers strop does not use",
        "fp8 fp4 moe_grouped_gemm moe_router_fusion apply_rope_fusion tp_comm_overlap transformer_impl cpu_offloading",
    ),
}


def check(job: Job) -> None:
    config, settings = job.config, job.settings
    if config.model_type not in _KINDS:
        raise InputError(
            f"learner: megatron takes {', '.join(_KINDS)}, and not a {config.model_type} model. Set learner=native"
        )
    lacking = {
        "model.lora": job.model.lora,
        "learner.offload": settings.offload,
        "learner.max_context_ranks": settings.max_context_ranks > 1,
        "learner.shard_ranks": settings.shard_ranks,
        "a model with `attention_bias` or `mlp_bias`": vars(config).get("attention_bias")
        or vars(config).get("mlp_bias"),
        f"a model with the activation {config.hidden_act}": config.hidden_act != "silu",
        "a rotary scaling that depends on length": rope.depends_on_length(config),
    }
    for name in (name for name, is_asked in lacking.items() if is_asked):
        raise InputError(f"learner: megatron does not take {name}. `learner: native` does")
    ours = {**_of_model(config, torch.float32), **_BUFFERS, **_of_adam(Adam(), torch.float32)}
    takers = TransformerConfig, DistributedDataParallelConfig, OptimizerConfig
    check_options(job, takers, dict.fromkeys(ours, OURS) | _WITHHELD)
    try:
        _check_layout(for_model(config, torch.float32, settings.options), for_buffers(settings.options), job.ranks)
    except (ValueError, AssertionError, ArithmeticError, TypeError) as error:  # Megatron raises all of these
        raise InputError(f"learner.options: {error}") from None


def _check_layout(model: Any, buffers: Any, ranks: int) -> None:
    tensor, stages = model.tensor_model_parallel_size, model.pipeline_model_parallel_size
    over_experts = model.expert_model_parallel_size * model.expert_tensor_parallel_size
    if min(tensor, stages, over_experts) < 1 or ranks % (tensor * stages) or ranks % (over_experts * stages):
        raise ValueError(
            f"a copy of the model takes {stages} stage(s) of {max(tensor, over_experts)} rank(s), "
            f"and cluster.learners is {ranks}, which is no multiple of that"
        )
    if model.num_query_groups % tensor:
        raise ValueError(f"tensor_model_parallel_size must divide the model's {model.num_query_groups} key heads")
    if (model.num_moe_experts or 1) % model.expert_model_parallel_size:
        raise ValueError(f"expert_model_parallel_size must divide the model's {model.num_moe_experts} experts")
    if model.num_moe_experts and tensor > 1 and not model.sequence_parallel:
        raise ValueError("with experts, tensor parallelism needs sequence_parallel")
    if buffers.use_megatron_fsdp and stages > 1:
        raise ValueError("use_megatron_fsdp does not go with a pipeline")
    if buffers.use_megatron_fsdp and ranks < 2 * max(tensor, over_experts):  # on one, it doubles gradients at each pass
        raise ValueError(f"use_megatron_fsdp needs cluster.learners to be {2 * max(tensor, over_experts)} or more here")


def for_model(config: Any, dtype: torch.dtype, options: Mapping[str, Any]) -> Any:
    defaults = {"sequence_parallel": options.get("tensor_model_parallel_size", 1) > 1}
    return TransformerConfig(**_of_model(config, dtype), **defaults | options_for(TransformerConfig, options))


def for_buffers(options: Mapping[str, Any]) -> Any:
    defaults = {"data_parallel_sharding_strategy": "optim_grads_params"} if options.get("use_megatron_fsdp") else {}
    own = defaults | options_for(DistributedDataParallelConfig, options)
    return DistributedDataParallelConfig(**options_for(DistributedDataParallelConfig, _BUFFERS), **own)


def for_optimizer(adam: Adam, dtype: torch.dtype, options: Mapping[str, Any]) -> Any:
    return OptimizerConfig(**_of_adam(adam, dtype), **options_for(OptimizerConfig, options))


def _of_model(config: Any, dtype: torch.dtype) -> dict[str, Any]:
    count, chosen = experts.shape_of(config) or (None, 2)
    routed = [
        int(number not in config.mlp_only_layers and not (number + 1) % config.decoder_sparse_step)
        for number in range(config.num_hidden_layers if count else 0)
    ]
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "add_qkv_bias": config.model_type == "qwen2",
        "qk_layernorm": config.model_type.startswith("qwen3"),
        "num_moe_experts": count,
        "moe_router_topk": chosen,
        "moe_layer_freq": routed or 1,
        "moe_ffn_hidden_size": count and config.moe_intermediate_size,
        "moe_router_pre_softmax": bool(count) and not config.norm_topk_prob,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",  # the one that lets ranks have passes of different lengths
        "variable_seq_lengths": True,
        "calculate_per_token_loss": True,  # so gradients are added up, and not averaged
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
    }


_BUFFERS = {
    "use_distributed_optimizer": True,
    "grad_reduce_in_fp32": True,
    "megatron_fsdp_main_grads_dtype": torch.float32,
    "check_for_nan_in_grad": False,  # such an update is skipped, where Megatron would stop
}


def _of_adam(adam: Adam, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "lr": 0.0,
        "weight_decay": adam.weight_decay,
        "adam_beta1": adam.betas[0],
        "adam_beta2": adam.betas[1],
        "clip_grad": adam.max_grad_norm or 0.0,
        "use_distributed_optimizer": True,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
    }
