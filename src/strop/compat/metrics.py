"""verl's names for the main metrics, so that a run can share a dashboard with verl's."""

_SAME = {
    "reward/mean": "critic/score/mean",
    "eval/reward/mean": "val-core/all/reward/mean",
    "loss": "actor/loss",
    "entropy": "actor/entropy",
    "kl": "actor/kl_loss",
    "grad_norm": "actor/grad_norm",
    "learning_rate": "actor/lr",
    "critic/loss": "critic/vf_loss",
    "critic/explained_variance": "critic/vf_explained_var",
    "lag/mean": "training/off_policy/trajectory_staleness/mean",
    "lag/max": "training/off_policy/trajectory_staleness/max",
    "tokens/flat": "perf/total_num_tokens",
    "time/step_s": "timing_s/step",
    "time/rollout_s": "timing_s/gen",
    "time/train_s": "timing_s/update_actor",
}


def with_verls_names(step: int, metrics: dict[str, float]) -> dict[str, float]:
    more = {theirs: metrics[ours] for ours, theirs in _SAME.items() if ours in metrics}
    if episodes := metrics.get("episodes"):
        more["response_length/mean"] = metrics["tokens/sampled"] / episodes
        more["tool_call_counts/mean"] = metrics["tools/calls"] / episodes
        more["num_turns/mean"] = 2 * metrics["turns/mean"]  # the prompt, each turn, and what is between two
    return metrics | more | {"training/global_step": step}
