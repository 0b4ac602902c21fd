"""Metrics of a set of episodes, and of what a step cost."""

import math
import statistics
import typing
from collections import Counter, defaultdict
from collections.abc import Sequence

from strop.episodes.episode import CallStatus, Episode, StopReason, scored
from strop.errors import RunError
from strop.runs.folder import Metrics
from strop.sampling.sampler import Usage

Groups = Sequence[Sequence[Episode]]

_Z = statistics.NormalDist().inv_cdf(0.975)


def flat(groups: Groups) -> list[Episode]:
    return [episode for group in groups for episode in group]


def rewards(episodes: Sequence[Episode]) -> list[float]:
    return [episode.reward for episode in episodes if episode.reward is not None]


def is_tied(group: Sequence[Episode]) -> bool:
    return len(set(rewards(group))) < 2


def summarize_step(trained: Groups, dropped: Groups, is_graded: bool) -> Metrics:
    """Dropped groups count too, or refilling would pull the mean reward towards the middle."""
    groups = [*trained, *dropped]
    metrics = summarize(groups) | {"groups": len(groups), "groups/dropped": len(dropped)}
    if is_graded:
        return metrics | {"groups/tied": sum(map(is_tied, groups))}
    return {name: value for name, value in metrics.items() if not name.startswith("reward/")}


def summarize(groups: Groups) -> Metrics:
    """At least one episode must have a reward."""
    episodes = flat(groups)
    parts = defaultdict(list)
    for episode in scored(episodes):
        for name, value in episode.reward_parts.items():
            parts[name].append(value)
    calls = [call for episode in episodes for call in episode.calls]
    stops, statuses = Counter(each.stop_reason for each in episodes), Counter(call.status for call in calls)
    return {
        "reward/mean": statistics.fmean(rewards(episodes)),
        "reward/std": statistics.pstdev(rewards(episodes)),
        "reward/timeouts": sum("timeout" in episode.notes for episode in episodes),
        **{f"reward_parts/{name}": statistics.fmean(values) for name, values in sorted(parts.items())},
        "episodes": len(episodes),
        "agent/errors": sum("agent_error" in episode.notes for episode in episodes),
        "turns/mean": statistics.fmean(len(episode.turns) for episode in episodes),
        **{f"stop/{reason}": stops[reason] for reason in typing.get_args(StopReason)},
        "tools/use_rate": statistics.fmean(any(call.status != "malformed" for call in each.calls) for each in episodes),
        "tools/calls": len(calls),
        **{f"tools/{status}": statuses[status] for status in typing.get_args(CallStatus)},
        "tools/truncated": sum(call.truncated for call in calls),
        "tokens/sampled": sum(episode.sampled_tokens for episode in episodes),
        "tokens/flat": sum(episode.flat_tokens for episode in episodes),
    }


def summarize_costs(
    rollout_s: float, train_s: float, step_s: float, sampler: Usage, train_flops: int, peak: float
) -> Metrics:
    return {
        "time/step_s": step_s,
        "time/rollout_s": rollout_s,
        "time/sampler_s": sampler.seconds,
        "time/waiting_s": rollout_s - sampler.seconds,
        "time/train_s": train_s,
        "time/store_s": step_s - rollout_s - train_s,
        "tokens/recomputed": sampler.recomputed_tokens,
        "replicas": sampler.replicas,
        "flops/sampler": sampler.flops,
        "utilization/step": (sampler.flops + train_flops) / step_s / peak,
        "utilization/rollout": sampler.flops / rollout_s / peak,
        "utilization/train": train_flops / train_s / peak,
    }


def summarize_memory(sampling: dict[str, int], training: dict[str, int]) -> Metrics:
    """From the peaks of a step's two phases. A CPU has only that of main memory."""
    sizes = {"host": training["host"]}
    if "allocated" in training:
        sizes |= {"rollout": sampling["allocated"], "train": training["allocated"]}
        sizes["reserved"] = max(sampling["reserved"], training["reserved"])
    return {f"memory/{name}_gb": size / 1e9 for name, size in sizes.items()}


def summarize_evaluation(groups: Groups, pass_reward: float) -> Metrics:
    by_task = [values for group in groups if (values := rewards(group))]
    low, high = _interval(by_task)
    most = max(map(len, by_task))
    sizes = sorted({most, *(2**power for power in range(most.bit_length()))})
    passes = {f"pass@{k}": _pass_at(k, by_task, pass_reward) for k in sizes}
    return summarize(groups) | {"reward/low": low, "reward/high": high, "tasks": len(groups)} | passes


def eval_names(metrics: Metrics) -> Metrics:
    """Return an evaluation's metrics under the names that they have beside a step's."""
    return {f"eval/{name}": value for name, value in metrics.items()}


def compare(ours: Groups, theirs: Groups) -> Metrics:
    """The difference in mean reward with its 95% interval, from pairs of groups on one task."""
    pairs = [(rewards(one), rewards(other)) for one, other in zip(ours, theirs, strict=True)]
    moves = [statistics.fmean(one) - statistics.fmean(other) for one, other in pairs if one and other]
    if not moves:
        raise RunError("No task has a reward on both sides.")
    count, better, worse = len(moves), sum(move > 0 for move in moves), sum(move < 0 for move in moves)
    mean = statistics.fmean(moves)
    low = high = None
    if set(moves) <= {-1.0, 0.0, 1.0}:  # Bonett and Price's, which is not a point when no task differs
        up, down = (better + 1) / (count + 2), (worse + 1) / (count + 2)
        spread = _Z * math.sqrt((up + down - (up - down) ** 2) / (count + 2))
        low, high = max(up - down - spread, -1.0), min(up - down + spread, 1.0)
    elif len(set(moves)) > 1:
        spread = _Z * statistics.stdev(moves) / math.sqrt(count)
        low, high = mean - spread, mean + spread
    values = {"mean": mean, "low": low, "high": high, "tasks": count, "better": better, "worse": worse}
    return {f"difference/{name}": value for name, value in values.items()}


def _interval(by_task: Sequence[Sequence[float]]) -> tuple[float | None, float | None]:
    """95%, for the mean reward. The unit is the task, since the samples of one are not independent."""
    values, count = [value for each in by_task for value in each], len(by_task)
    mean = statistics.fmean(values)
    if set(values) <= {0.0, 1.0}:  # Wilson's, which still says something when all pass or all fail
        spread = _Z * math.sqrt(count * mean * (1 - mean) + _Z**2 / 4)
        middle, scale = count * mean + _Z**2 / 2, count + _Z**2
        return max((middle - spread) / scale, 0.0), min((middle + spread) / scale, 1.0)
    if count < 2:
        return None, None
    spread = _Z * statistics.stdev(map(statistics.fmean, by_task)) / math.sqrt(count)
    return mean - spread, mean + spread


def _pass_at(k: int, by_task: Sequence[Sequence[float]], pass_reward: float) -> float:
    """The chance that one of k samples passes, over the tasks that have k scored ones."""
    return statistics.fmean(
        1 - math.comb(sum(value < pass_reward for value in values), k) / math.comb(len(values), k)
        for values in by_task
        if len(values) >= k
    )
