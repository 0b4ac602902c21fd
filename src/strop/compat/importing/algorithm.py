"""The recipe's `algorithm`, from verl's keys."""

from typing import Any

from strop.algorithms.settings import AlgorithmSettings, applies
from strop.compat.importing.keys import Keys

_CREDITS = {
    **{name: name for name in ("gae", "grpo", "rloo", "opo", "remax", "gpg", "gdpo")},
    "grpo_vectorized": "grpo",
    "rloo_vectorized": "rloo",
    "grpo_passk": "pass_at_k",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
    "optimal_token_baseline": "token_baseline",
    "tir_optimal_token_baseline": "tool_token_baseline",
}
_LOSSES = {
    name: name for name in ("gspo", "sapo", "cispo", "dppo_tv", "dppo_kl", "geo_mean", "clip_cov", "kl_cov", "dro")
}
_LOSSES |= {"vanilla": "clip", "gpg": "reinforce"}
_AGGREGATIONS = {
    "token-mean": "token_mean",
    "token-sum": "token_sum",
    "seq-mean-token-sum": "episode_sum",
    "seq-mean-token-mean": "episode_mean",
    "seq-mean-token-sum-norm": "constant",
}
_ESTIMATORS = {name: name for name in ("k1", "k2", "k3", "abs", "k1+", "k3+", "abs+")}
_ESTIMATORS |= {"kl": "k1", "kl+": "k1+", "mse": "k2", "low_var_kl": "k3", "low_var_kl+": "k3+"}
# Both have the same defaults for these.
_NUMBERS = {
    "algorithm.gamma": "discount",
    "algorithm.lam": "gae_lambda",
    "A.actor.clip_ratio_low": "clip_low",
    "A.actor.clip_ratio_high": "clip_high",
    "A.actor.clip_ratio_c": "dual_clip",
    "A.actor.tau_pos": "tau_positive",
    "A.actor.tau_neg": "tau_negative",
    "A.actor.entropy_coeff": "entropy_weight",
    "A.actor.loss_scale_factor": "constant_tokens",
}
_BY_LOSS = {
    "clip_cov": {"clip_cov_ratio": "cov_share"},
    "kl_cov": {"kl_cov_ratio": "cov_share", "ppo_kl_coef": "trust_weight"},
    "dro": {"dro_beta": "trust_weight"},
}


def algorithm(keys: Keys, response_tokens: int) -> dict[str, Any]:
    own = {"credit": _chosen(keys, "algorithm.adv_estimator", "gae", _CREDITS, "credit")}
    if own["credit"] == "grpo" and not keys.take("algorithm.norm_adv_by_std_in_grpo", True, "algorithm.credit"):
        own["credit"] = "dr_grpo"
    keys.idle("only grpo reads it", "algorithm.norm_adv_by_std_in_grpo")
    own["loss"] = _chosen(keys, "A.actor.policy_loss.loss_mode", "vanilla", _LOSSES, "loss")
    if own["loss"] == "gspo" and "A.actor.loss_agg_mode" in keys:
        own["aggregation"] = _chosen(keys, "A.actor.loss_agg_mode", "token-mean", _AGGREGATIONS, "aggregation")
    elif own["loss"] in ("gspo", "sapo", "geo_mean"):
        keys.idle(f"verl ignores it with {own['loss']}", "A.actor.loss_agg_mode")
    elif (mean := _chosen(keys, "A.actor.loss_agg_mode", "token-mean", _AGGREGATIONS, "aggregation")) != "token_mean":
        own["aggregation"] = mean
    keys.idle("verl reads clip_ratio_low and clip_ratio_high in its place", "A.actor.clip_ratio")
    numbers = _NUMBERS | {f"A.actor.policy_loss.{key}": name for key, name in _BY_LOSS.get(own["loss"], {}).items()}
    for key, name in numbers.items():
        if key in keys and applies(name, own):
            own[name] = keys.take(key, 0.0, f"algorithm.{name}")
        keys.idle("this algorithm does not read it", key)
    if own["credit"] == "gdpo":
        parts = keys.take("algorithm.gdpo_reward_keys", [], "algorithm.parts")
        own["parts"] = dict(
            zip(parts, keys.take("algorithm.gdpo_reward_weights", [1] * 99, "algorithm.parts"), strict=False)
        )
    own |= _critic(keys, own["credit"] == "gae") | _kl(keys) | _shaping(keys, response_tokens) | _correction(keys)
    defaults = AlgorithmSettings()
    own = {name: value for name, value in own.items() if value != getattr(defaults, name)}
    return {"use": "ppo" if own.get("credit") == "gae" and own.pop("credit") else "grpo"} | own


def _chosen(keys: Keys, key: str, default: str, choices: dict[str, str], name: str) -> Any:
    if (value := str(keys.take(key, default, f"algorithm.{name}"))) not in choices:
        keys.lacking(f"strop has no such {name}, and would use {choices[default]}", key)
    return choices.get(value, choices[default])


def _critic(keys: Keys, has_critic: bool) -> dict[str, Any]:
    if not has_critic:
        keys.idle("there is no critic", "trainer.critic_warmup", *keys.under("critic."))
        return {}
    if keys.peek("critic.model.path") in (None, keys.peek("A.model.path")):
        keys.idle("the critic starts as the policy", "critic.model.path")
    names = {
        "critic.optim.lr": "learning_rate",
        "critic.cliprange_value": "clip",
        "trainer.critic_warmup": "warmup_steps",
    }
    own = {name: keys.take(key, 0.0, f"algorithm.critic.{name}") for key, name in names.items() if key in keys}
    return {"critic": own} if own else {}


def _kl(keys: Keys) -> dict[str, Any]:
    in_loss = keys.take("A.actor.use_kl_loss", False, "algorithm.kl_weight") and keys.peek("A.actor.kl_loss_coef", 1e-3)
    in_reward = keys.take("algorithm.use_kl_in_reward", False, "algorithm.kl_in")
    in_reward, own = in_reward and keys.peek("algorithm.kl_ctrl.kl_coef", 1e-3), {}
    if in_loss:
        own["kl_weight"] = keys.take("A.actor.kl_loss_coef", 1e-3, "algorithm.kl_weight")
        if (estimator := _chosen(keys, "A.actor.kl_loss_type", "low_var_kl", _ESTIMATORS, "kl_estimator")) == "k1":
            keys.lacking("in a loss its gradient is only noise, so strop would use k1+", "A.actor.kl_loss_type")
        own |= {} if estimator == "k3" else {"kl_estimator": "k1+" if estimator == "k1" else estimator}
        if in_reward:
            keys.lacking("the KL goes into the loss or the reward, and not both", "algorithm.use_kl_in_reward")
    elif in_reward:
        own = {"kl_in": "reward", "kl_weight": keys.take("algorithm.kl_ctrl.kl_coef", 1e-3, "algorithm.kl_weight")}
        own["kl_estimator"] = _chosen(keys, "algorithm.kl_penalty", "kl", _ESTIMATORS, "kl_estimator")
        if keys.take("algorithm.kl_ctrl.type", "fixed", "algorithm.kl_target") == "adaptive":
            own["kl_target"] = keys.take("algorithm.kl_ctrl.target_kl", 0.1, "algorithm.kl_target")
            own["kl_horizon_episodes"] = keys.take("algorithm.kl_ctrl.horizon", 10_000, "algorithm.kl_horizon_episodes")
    keys.idle("this KL is off", *keys.under("A.actor.kl_loss_"), *keys.under("algorithm.kl_"))
    return own


def _shaping(keys: Keys, response_tokens: int) -> dict[str, Any]:
    own: dict[str, Any] = {}
    if keys.take("algorithm.filter_groups.enable", False, "algorithm.refill_rounds"):
        batches = keys.take("algorithm.filter_groups.max_num_gen_batches", 0, "algorithm.refill_rounds")
        own["refill_rounds"] = max(batches - 1, 1) if batches > 0 else 100
    keys.idle("a group with one reward for all is replaced by one new task", *keys.under("algorithm.filter_groups."))
    keys.idle("a step asks for as many tasks as it lacks", "data.gen_batch_size")
    manager = keys.peek(keys.first("reward.reward_manager.name", "reward_model.reward_manager"))
    homes = "reward.reward_kwargs.overlong_buffer_cfg.", "reward_model.reward_kwargs.overlong_buffer_cfg."
    for home in (*homes, "reward_model.overlong_buffer."):
        if manager == "dapo" and keys.take(f"{home}enable", False, "algorithm.overlong_penalty"):
            own["overlong_penalty"] = keys.take(f"{home}penalty_factor", 1.0, "algorithm.overlong_penalty")
            own["overlong_share"] = keys.take(f"{home}len", 0, "algorithm.overlong_share") / response_tokens
        keys.idle("only the manager dapo has this penalty, and strop always logs it", *keys.under(home))
    for key in ("reward.reward_kwargs.max_resp_len", "reward_model.reward_kwargs.max_resp_len"):
        keys.only(key, response_tokens, "the penalty ends at the response's own limit", "overlong_penalty" in own)
    return own


def _correction(keys: Keys) -> dict[str, Any]:
    home = "algorithm.rollout_correction."
    keys.only(f"{home}rollout_is_batch_normalize", False, "weights are not normalized")
    if keys.take(f"{home}bypass_mode", False, "algorithm.correction"):
        keys.only(f"{home}loss_type", "ppo_clip", "bypass works through a loss's ratio")
        keys.idle("bypass weighs nothing", f"{home}rollout_is", f"{home}rollout_is_threshold")
        return {"correction": "bypass"}
    if not (level := keys.take(f"{home}rollout_is", None, "algorithm.correction")):
        keys.idle("no correction is on", f"{home}rollout_is_threshold", f"{home}loss_type")
        return {}
    if not isinstance(cap := keys.peek(key := f"{home}rollout_is_threshold") or 2.0, str):
        return {"correction": level, "correction_cap": keys.take(key, cap, "algorithm.correction_cap")}
    keys.lacking("for bounds on both sides, see `algorithm.reject`", key)
    return {"correction": level}
