"""Keeps account of verl's keys: each is mapped, is not needed, or is unsupported."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from strop.compat.importing.words import readable, why_unknown
from strop.errors import InputError, shorten

_PREFIX = "actor_rollout_ref."

# Keys that we lack, with the values at which they do nothing. `A.` stands for the prefix above.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    r".*(dropout|pdrop|loss_coeff|min_lr_ratio|freeze_vision_tower|ignore_eos|use_pf_ppo)|A\.actor\.shuffle": (0,),
    r"critic\.optim\.lr_warmup_steps_ratio": (0,),
    r"A\.rollout\.do_sample|critic\.grad_clip": (1,),
    r"data\.\w+_max_samples": (-1,),
    r".*router_replay\.mode": ("R3",),
    r".*lora_adapter_path|.*override_optimizer_config\.(?!.*(offload|precision|overlap)).*": (),
}
# The first that matches counts.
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
    kind: Literal["mapped", "not needed", "unsupported", "UNSUPPORTED"]
    """In capitals, it changes what is learned."""
    text: str


_UNKNOWN = Verdict("UNSUPPORTED", "strop has nothing like it, or does not know it")


class Keys:
    def __init__(self, values: dict[str, Any]) -> None:
        self._values = {key.replace(_PREFIX, "A.", 1): value for key, value in values.items()}
        self._verdicts: dict[str, Verdict] = {}

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def under(self, prefix: str) -> list[str]:
        return [key for key in self._values if key.startswith(prefix)]

    def first(self, *keys: str) -> str:
        """Of the names that a key has had."""
        return next((key for key in keys if key in self), keys[0])

    def is_known(self, key: str) -> bool:
        return not why_unknown(str(self._values.get(key)))

    def peek(self, key: str, default: Any = None, depth: int = 0) -> Any:
        if (value := self._values.get(key)) is None:
            return default
        if why := why_unknown(value if isinstance(value, str) else ""):
            raise InputError(f"{why}, and {_long(key)} needs it")
        if isinstance(value, str) and (others := re.findall(r"\$\{([\w.]+)\}", value)):
            found = {each: depth < 9 and self.peek(each.replace(_PREFIX, "A.", 1), None, depth + 1) for each in others}
            if missing := [each for each in others if not found[each]]:
                raise InputError(f"{_long(key)} refers to {missing[0]}, which is not given")
            whole = found[others[0]] if value == f"${{{others[0]}}}" else None
            value = whole or re.sub(r"\$\{([\w.]+)\}", lambda each: str(found[each[1]]), value)
        if "${" in str(value):
            raise InputError(f"{_long(key)}={shorten(str(value), 60)} is not understood")
        is_number = isinstance(default, int | float)
        if is_number and not isinstance(value, int | float):
            raise InputError(f"{_long(key)} is {shorten(repr(value), 60)}, and not like its default, {default}")
        return value

    def take(self, key: str, default: Any, to: str) -> Any:
        self._note(Verdict("mapped", to), key)
        return self.peek(key, default)

    def idle(self, why: str, *keys: str) -> None:
        self._note(Verdict("not needed", why), *(key for key in keys if key not in self._verdicts))

    def lacking(self, why: str, *keys: str, matters: bool = True) -> None:
        self._note(Verdict("UNSUPPORTED" if matters else "unsupported", why), *keys)

    def only(self, key: str, neutral: Any, why: str, matters: bool = True) -> None:
        """A key that we lack, unless it has the value at which it does nothing."""
        if self.peek(key) in (None, neutral):
            return self.idle("strop does the same", key)
        self.lacking(why, key, matters=matters)

    def report(self) -> list[tuple[str, str, Verdict]]:
        return [(_long(key), readable(str(value)), self._verdict(key)) for key, value in self._values.items()]

    def _note(self, verdict: Verdict, *keys: str) -> None:
        self._verdicts |= dict.fromkeys(keys, verdict)

    def _verdict(self, key: str) -> Verdict:
        if key in self._verdicts:
            return self._verdicts[key]
        for pattern, neutral in _NEUTRAL.items():
            if re.fullmatch(pattern, key):
                is_idle = self._values[key] in (None, *neutral)
                return Verdict("not needed", "strop does the same") if is_idle else _UNKNOWN
        if why := next((why for pattern, why in _NOT_NEEDED.items() if re.fullmatch(pattern, key)), None):
            return Verdict("not needed", why)
        if self._values[key] is None:
            return Verdict("not needed", "it is null")
        return _UNKNOWN


def _long(key: str) -> str:
    return re.sub(r"^A\.", _PREFIX, key)
