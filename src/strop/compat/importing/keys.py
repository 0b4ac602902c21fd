"""Records what the importer does with each of verl's keys: it is mapped, is not needed, or is unsupported.

Throughout the importer, `A.` at the start of a key is short for `actor_rollout_ref.`.
"""

import re
from dataclasses import dataclass
from typing import Any, Literal

from strop.compat.importing.unknowns import readable, why_unknown
from strop.errors import InputError, shorten

_PREFIX = "actor_rollout_ref."
_REFERENCE = re.compile(r"\$\{([\w.]+)\}")
_MAX_REFERENCE_DEPTH = 9

# Patterns of keys that strop lacks, with the values at which they do nothing in verl.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    r".*(dropout|pdrop|loss_coeff|min_lr_ratio|freeze_vision_tower|ignore_eos|use_pf_ppo)|A\.actor\.shuffle": (0,),
    r"critic\.optim\.lr_warmup_steps_ratio": (0,),
    r"A\.rollout\.do_sample|critic\.grad_clip": (1,),
    r"data\.\w+_max_samples": (-1,),
    r".*router_replay\.mode": ("R3",),
    r".*lora_adapter_path|.*override_optimizer_config\.(?!.*(offload|precision|overlap)).*": (),
}
# Patterns of keys that do not change what is learned, with the reason to report. The first that matches counts.
_NOT_NEEDED = {
    r"A\.rollout\.name": "the embedded sampler draws from the same distribution. `sampler: vllm` or `sglang` keeps it",
    r".*(micro_batch_size|max_token_len|use_dynamic_bsz|balance_batch|use_remove_padding|val_batch_size|pad_mode).*": (
        "strop packs token trees by itself, and the gradient does not depend on it"
    ),
    r"(.*\.)?(megatron|veomni|torchtitan|automodel)\..*|(.*\.)?(strategy|model_engine)": (
        "FSDP2 learns the same. `learner` keeps another back end, and `learner.options` takes its layout"
    ),
    r"(.*\.)?(fsdp_config|engine)\..*"
    r"|.*(ulysses|_offload|gradient_checkpointing|fused_kernel|use_liger|torch_compile|entropy_checkpointing).*"
    r"|.*(entropy_from_logits|attn_implementation|nccl_timeout|use_shm|hybrid_engine|override_optimizer_config).*": (
        "it lays the work out over devices, and does not change what is learned"
    ),
    r"A\.rollout\.(\w*parallel_size|gpu_memory_utilization|enable_\w*(prefill|caching|mode)"
    r"|enforce_eager|free_cache_engine|max_num_\w+|max_model_len|mode|dtype|load_format|layered_summon"
    r"|engine_kwargs\..*|checkpoint_engine\..*"
    r"|cudagraph\w*|update_weights\w*|disable_log_stats|multi_stage_wake_up"
    r"|nnodes|n_gpus_per_node|agent\.num_workers)": ("it tunes verl's inference server"),
    r"A\.rollout\.calculate_log_probs": "sampler and learner are always compared",
    r"A\.rollout\.multi_turn\.(enable|format|tokenization_sanity_check_mode|use_inference_chat_template)"
    r"|data\.(return_raw_chat|return_multi_modal_inputs|ignore_input_ids_mismatch|multiturn\.enable)": (
        "the model's own template renders messages and shows how calls are written"
    ),
    r"data\.validation_shuffle|.*max_position_embeddings|trainer\.(max_critic_ckpt_to_keep|ray_wait\w+)": (
        "it does not change what is learned"
    ),
    r"data\.truncation": "no prompt is cut: a long one is an error, or is dropped",
    r"ray_kwargs\..*|ray_init\..*|hydra\..*|trainer\.(device|use_legacy_worker_impl|use_v1)|data\.\w*workers"
    r"|(reward|reward_model)\.(launch_reward_fn_async|num_workers|use_reward_loop)": "it places verl's processes",
    r".*profil.*|A\.rollout\.trace\..*": "every step reports where its time went",
    r"trainer\.(rollout_data_dir|validation_data_dir|log_val_generations)": "every episode is stored: see `strop view`",
    r"trainer\.(resume_mode|default_hdfs_dir|remove_previous_ckpt_in_save|del_local_ckpt_after_load)"
    r"|.*checkpoint\..*": ("the same command resumes, and checkpoints are Hugging Face folders"),
    r"trainer\.val_before_train": "evaluation always runs at the start",
    r".*trust_remote_code": "a model's own code is never run, and one that needs it is refused",
    r"A\.agent\.(mask_observations|min_turns|call_tool_first|force_finish_for_last_turn|rolling_with_prompt"
    r"|additional_eos_token_ids|truncate_response_side|max_start_length|max_concurrent_trajectories)": (
        "VerlTool's own loop does the same without it"
    ),
    r"A\.agent\.(retokenization)": "sampled ids are never encoded again",
    r"A\.agent\.tool_call_max_retries": "a tool that is down is an outage, which is not trained on",
}


@dataclass(frozen=True)
class Verdict:
    """What became of one of verl's keys."""

    kind: Literal["mapped", "not needed", "unsupported", "UNSUPPORTED"]
    """`UNSUPPORTED`, in capitals, means that leaving the key out changes what is learned."""
    text: str
    """The recipe key that it is mapped to, or the reason why it is not mapped."""


_UNKNOWN = Verdict("UNSUPPORTED", "strop has nothing like it, or does not know it")


class Keys:
    """The keys that a launch gives verl, and the verdict on each.

    The code that makes the recipe reads values with `take`, and rules on other keys with `idle`, `lacking` and `only`.
    A key that it never mentions is looked up in this module's tables, and is UNSUPPORTED if it is not there, so that
    nothing is dropped silently.
    """

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = {_abbreviated(key): value for key, value in values.items()}
        self._verdicts: dict[str, Verdict] = {}

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def under(self, prefix: str) -> list[str]:
        """Return the given keys that start with `prefix`."""
        return [key for key in self._values if key.startswith(prefix)]

    def first(self, *keys: str) -> str:
        """Of the names that one key has in verl's versions, return the first that is given, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def is_known(self, key: str) -> bool:
        """Return whether the key's value can be told without running the script."""
        return not why_unknown(str(self._values.get(key)))

    def peek(self, key: str, default: Any = None, depth: int = 0) -> Any:
        """Return the key's value, with references to other keys resolved, and record no verdict.

        It is an InputError if the value is unknown, or if the default is a number and the value is not.
        """
        value = self._values.get(key)
        if value is None:
            return default
        if isinstance(value, str):
            if why := why_unknown(value):
                raise InputError(f"{why}, and {_in_full(key)} needs it")
            value = self._interpolated(key, value, depth)
        if "${" in str(value):
            raise InputError(f"{_in_full(key)}={shorten(str(value), 60)} is not understood")
        if isinstance(default, int | float) and not isinstance(value, int | float):
            raise InputError(f"{_in_full(key)} is {shorten(repr(value), 60)}, and not like its default, {default}")
        return value

    def take(self, key: str, default: Any, to: str) -> Any:
        """Return the key's value as `peek` does, and record that it is mapped to the recipe key `to`."""
        self._verdicts[key] = Verdict("mapped", to)
        return self.peek(key, default)

    def idle(self, why: str, *keys: str) -> None:
        """Record that the keys are not needed. Those that have a verdict already keep it."""
        for key in keys:
            self._verdicts.setdefault(key, Verdict("not needed", why))

    def lacking(self, why: str, *keys: str, matters: bool = True) -> None:
        """Record that the keys are unsupported. `matters` says whether that changes what is learned."""
        for key in keys:
            self._verdicts[key] = Verdict("UNSUPPORTED" if matters else "unsupported", why)

    def only(self, key: str, neutral: Any, why: str, matters: bool = True) -> None:
        """Record that the key is unsupported, unless it has the `neutral` value, at which strop does the same."""
        if self.peek(key) in (None, neutral):
            self.idle("strop does the same", key)
        else:
            self.lacking(why, key, matters=matters)

    def report(self) -> list[tuple[str, str, Verdict]]:
        """Return each given key's full name, its value as text, and its verdict."""
        return [(_in_full(key), readable(str(value)), self._verdict(key)) for key, value in self._values.items()]

    def _interpolated(self, key: str, text: str, depth: int) -> Any:
        """Resolve OmegaConf's `${other.key}`. A value that is one such reference and no more keeps the other's type."""
        values = {}
        for name in _REFERENCE.findall(text):
            values[name] = self.peek(_abbreviated(name), None, depth + 1) if depth < _MAX_REFERENCE_DEPTH else None
        for name, value in values.items():
            if not value:
                raise InputError(f"{_in_full(key)} refers to {name}, which is not given")
        if whole := _REFERENCE.fullmatch(text):
            return values[whole[1]]
        return _REFERENCE.sub(lambda reference: str(values[reference[1]]), text)

    def _verdict(self, key: str) -> Verdict:
        if key in self._verdicts:
            return self._verdicts[key]
        for pattern, neutral_values in _NEUTRAL.items():
            if re.fullmatch(pattern, key):
                is_neutral = self._values[key] in (None, *neutral_values)
                return Verdict("not needed", "strop does the same") if is_neutral else _UNKNOWN
        for pattern, why in _NOT_NEEDED.items():
            if re.fullmatch(pattern, key):
                return Verdict("not needed", why)
        if self._values[key] is None:
            return Verdict("not needed", "it is null")
        return _UNKNOWN


def _abbreviated(key: str) -> str:
    return key.replace(_PREFIX, "A.", 1)


def _in_full(key: str) -> str:
    return re.sub(r"^A\.", _PREFIX, key)
