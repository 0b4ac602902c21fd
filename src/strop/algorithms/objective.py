"""All that an update minimizes, for each token, and what each token's value is divided by."""

from collections import ChainMap
from collections.abc import Sequence

import torch
from torch import Tensor

from strop.algorithms import importance_sampling as correction
from strop.algorithms.divergences import forward_kl, kl
from strop.algorithms.losses import PolicyLoss
from strop.algorithms.sample import Sample, Tokens
from strop.algorithms.settings import AlgorithmSettings


def policy_objective(loss: PolicyLoss, settings: AlgorithmSettings, kl_weight: float, given: Tokens) -> Tokens:
    """`loss` is minimized, and the rest is reported."""
    logprob = given["logprob"]
    tokens: Tokens = ChainMap({}, given, {"old_logprob": logprob.detach()})  # type: ignore[arg-type]
    values = {"logprob": logprob, "loss": loss.per_token(anchored(tokens, settings), settings)}
    if settings.teacher:
        values["distill"] = (
            forward_kl(tokens["raw_top_logprobs"], tokens["teacher_top_logprobs"])
            if settings.distill == "forward_kl"
            else kl(tokens["raw_logprob"], tokens["teacher_logprob"], settings.distill_estimator)
        )
        values["loss"] = values["loss"] + settings.distill_weight * values["distill"]
    if settings.correction == "token" or "importance" in tokens:
        weights = tokens["importance"] if "importance" in tokens else correction.importance(tokens, settings)
        values |= {"loss": values["loss"] * weights, "importance/mean": weights, "importance/rejected": weights == 0}
    if settings.entropy_weight:
        values["loss"] = values["loss"] - settings.entropy_weight * tokens["entropy"]
    if settings.kl_weight and settings.kl_in == "loss":
        assert settings.kl_estimator
        values["kl"] = kl(tokens["raw_logprob"], tokens["reference_logprob"], settings.kl_estimator)
        values["loss"] = values["loss"] + kl_weight * values["kl"]
    return values | {"drift": (logprob - tokens["old_logprob"]).abs()}


def anchored(tokens: Tokens, settings: AlgorithmSettings) -> Tokens:
    """With `bypass`, a loss takes its ratio against the weights that sampled, not those that the step began with."""
    if settings.correction != "bypass":
        return tokens
    return ChainMap({"old_logprob": tokens["sampler_logprob"]}, tokens)  # type: ignore[arg-type]


def value_objective(clip: float, tokens: Tokens) -> Tokens:
    value, old, target = tokens["value"], tokens["old_value"], tokens["return"]
    clipped = old + (value - old).clamp(-clip, clip)
    return {"loss": torch.maximum((value - target).square(), (clipped - target).square()) / 2}


def denominators(update: Sequence[Sample], computed: Sequence[Sample], settings: AlgorithmSettings) -> Tensor:
    """For each token that is `computed`. The counts are over the whole `update`, skipped episodes included."""
    tokens, episodes = sum(each.length for each in update), sum(bool(each.length) for each in update)
    lengths = torch.tensor([each.length for each in computed], dtype=torch.int64)
    if settings.aggregation == "episode_mean":
        return (episodes * lengths).repeat_interleave(lengths).float()
    counts = {"token_mean": tokens, "token_sum": 1, "episode_sum": episodes}
    count = counts.get(str(settings.aggregation)) or episodes * (settings.constant_tokens or 1)
    return torch.full((int(lengths.sum()),), float(count))
