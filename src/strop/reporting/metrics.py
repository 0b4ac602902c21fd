"""Computes the metrics of training steps and evaluations: rewards, tool use, time, memory, pass@k and intervals."""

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
"""Episodes in groups, one for each task."""

_Z = statistics.NormalDist().inv_cdf(0.975)
"""Half the width of a 95% confidence interval, in standard errors."""


def flat(groups: Groups) -> list[Episode]:
    """Return the episodes of all groups in one list."""
    return [episode for group in groups for episode in group]


def rewards(episodes: Sequence[Episode]) -> list[float]:
    """Return the rewards of the episodes that have one. One that ended in an outage has none."""
    return [episode.reward for episode in episodes if episode.reward is not None]


def has_zero_variance(group: Sequence[Episode]) -> bool:
    """Return whether this is a zero-variance group: its rewards are all equal, so no episode has an advantage."""
    return len(set(rewards(group))) < 2


def summarize_step(trained: Groups, dropped: Groups, is_graded: bool) -> Metrics:
    """Return the metrics of a training step's episodes, without those of rewards unless `is_graded`.

    The zero-variance groups that dynamic sampling dropped count too, or the mean reward would be pulled towards the
    middle.
    """
    groups = [*trained, *dropped]
    metrics = summarize(groups) | {"groups": len(groups), "groups/dropped": len(dropped)}
    if is_graded:
        return metrics | {"groups/tied": sum(map(has_zero_variance, groups))}
    return {name: value for name, value in metrics.items() if not name.startswith("reward/")}


def summarize(groups: Groups) -> Metrics:
    """Return the episodes' rewards, stop reasons, tool calls and tokens as metrics. At least one must have a reward."""
    episodes = flat(groups)
    parts = defaultdict(list)
    for episode in scored(episodes):
        for name, value in episode.reward_parts.items():
            parts[name].append(value)
    calls = [call for episode in episodes for call in episode.calls]
    stops = Counter(episode.stop_reason for episode in episodes)
    statuses = Counter(call.status for call in calls)
    return {
        "reward/mean": statistics.fmean(rewards(episodes)),
        "reward/std": statistics.pstdev(rewards(episodes)),
        "reward/timeouts": sum("timeout" in episode.notes for episode in episodes),
        **{f"reward_parts/{name}": statistics.fmean(values) for name, values in sorted(parts.items())},
        "episodes": len(episodes),
        "agent/errors": sum("agent_error" in episode.notes for episode in episodes),
        "turns/mean": statistics.fmean(len(episode.turns) for episode in episodes),
        **{f"stop/{reason}": stops[reason] for reason in typing.get_args(StopReason)},
        "tools/use_rate": statistics.fmean(map(_uses_a_tool, episodes)),
        "tools/calls": len(calls),
        **{f"tools/{status}": statuses[status] for status in typing.get_args(CallStatus)},
        "tools/truncated": sum(call.truncated for call in calls),
        "tokens/sampled": sum(episode.sampled_tokens for episode in episodes),
        "tokens/flat": sum(episode.flat_tokens for episode in episodes),
    }


def _uses_a_tool(episode: Episode) -> bool:
    return any(call.status != "malformed" for call in episode.calls)


def summarize_costs(
    rollout_s: float, train_s: float, step_s: float, sampler: Usage, train_flops: int, peak: float
) -> Metrics:
    """Return where a step's time went, and its utilization (MFU) against the devices' `peak` operations a second."""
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
    """Return a step's memory metrics from the peak bytes of its two phases. On a CPU there is only the host's."""
    sizes = {"host": training["host"]}
    if "allocated" in training:
        sizes |= {"rollout": sampling["allocated"], "train": training["allocated"]}
        sizes["reserved"] = max(sampling["reserved"], training["reserved"])
    return {f"memory/{name}_gb": size / 1e9 for name, size in sizes.items()}


def summarize_evaluation(groups: Groups, pass_reward: float) -> Metrics:
    """Return `summarize`, with a 95% interval of the mean reward, and pass@k for powers of two and the group size."""
    rewards_by_task = [values for values in map(rewards, groups) if values]
    low, high = _confidence_interval(rewards_by_task)
    samples = max(map(len, rewards_by_task))
    powers_of_two = {2**power for power in range(samples.bit_length())}
    passes = {f"pass@{k}": _pass_at(k, rewards_by_task, pass_reward) for k in sorted(powers_of_two | {samples})}
    return summarize(groups) | {"reward/low": low, "reward/high": high, "tasks": len(groups)} | passes


def eval_names(metrics: Metrics) -> Metrics:
    """Return an evaluation's metrics under the names that they have beside a step's."""
    return {f"eval/{name}": value for name, value in metrics.items()}


def compare(ours: Groups, theirs: Groups) -> Metrics:
    """Return the difference in mean reward with its paired 95% interval. Both have the same tasks in the same order."""
    differences = []
    for our_group, their_group in zip(ours, theirs, strict=True):
        our_rewards, their_rewards = rewards(our_group), rewards(their_group)
        if our_rewards and their_rewards:
            differences.append(statistics.fmean(our_rewards) - statistics.fmean(their_rewards))
    if not differences:
        raise RunError("No task has a reward on both sides.")
    tasks = len(differences)
    better = sum(difference > 0 for difference in differences)
    worse = sum(difference < 0 for difference in differences)
    mean = statistics.fmean(differences)
    low = high = None
    if set(differences) <= {-1.0, 0.0, 1.0}:  # Bonett and Price's interval, which is not a point when no task differs
        up = (better + 1) / (tasks + 2)
        down = (worse + 1) / (tasks + 2)
        margin = _Z * math.sqrt((up + down - (up - down) ** 2) / (tasks + 2))
        low, high = max(up - down - margin, -1.0), min(up - down + margin, 1.0)
    elif len(set(differences)) > 1:
        margin = _Z * statistics.stdev(differences) / math.sqrt(tasks)
        low, high = mean - margin, mean + margin
    values = {"mean": mean, "low": low, "high": high, "tasks": tasks, "better": better, "worse": worse}
    return {f"difference/{name}": value for name, value in values.items()}


def _confidence_interval(rewards_by_task: Sequence[Sequence[float]]) -> tuple[float | None, float | None]:
    """Return a 95% interval of the mean reward. It counts tasks, since the samples of one are not independent."""
    values = [value for task_rewards in rewards_by_task for value in task_rewards]
    tasks = len(rewards_by_task)
    mean = statistics.fmean(values)
    if set(values) <= {0.0, 1.0}:  # Wilson's interval, which still says something when all pass or all fail
        margin = _Z * math.sqrt(tasks * mean * (1 - mean) + _Z**2 / 4)
        middle = tasks * mean + _Z**2 / 2
        scale = tasks + _Z**2
        return max((middle - margin) / scale, 0.0), min((middle + margin) / scale, 1.0)
    if tasks < 2:
        return None, None
    margin = _Z * statistics.stdev(map(statistics.fmean, rewards_by_task)) / math.sqrt(tasks)
    return mean - margin, mean + margin


def _pass_at(k: int, rewards_by_task: Sequence[Sequence[float]], pass_reward: float) -> float:
    """Estimate the chance that at least one of k samples passes, over the tasks that have k or more rewards."""
    chances = []
    for task_rewards in rewards_by_task:
        if len(task_rewards) >= k:
            failures = sum(reward < pass_reward for reward in task_rewards)
            chances.append(1 - math.comb(failures, k) / math.comb(len(task_rewards), k))
    return statistics.fmean(chances)
