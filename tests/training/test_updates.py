"""One step's updates, on a tiny model and made-up episodes."""

import asyncio
import math
import random
import re
import typing
from pathlib import Path

import pytest
import torch
from support import tiny, trees

from strop import Recipe
from strop.agents.episode_limits import EpisodeLimits
from strop.algorithms.advantages import ESTIMATORS
from strop.algorithms.losses import LOSSES
from strop.algorithms.settings import Aggregation, AlgorithmSettings
from strop.config.train_settings import TrainSettings
from strop.errors import InputError, RunError
from strop.learning.learner import LearnerSettings
from strop.learning.optimizer import Adam
from strop.learning.single_device import SingleDeviceLearner
from strop.sampling.embedded.sampler import EmbeddedSampler
from strop.sampling.sampler import SamplerSettings, SamplingParams
from strop.training.prepare import Preparer
from strop.training.trained_model import TrainedModel
from strop.training.update import Updater


class Descending(SingleDeviceLearner):
    """Plain gradient descent, since Adam would blow rounding up. It keeps each update's gradient."""

    async def step(self, learning_rate):
        weights = [each for each in self.model.masters if each.grad is not None]
        self.gradients.append(torch.cat([torch.zeros(0), *(each.grad.flatten() for each in weights)]))
        for each in weights:
            each.data -= learning_rate * each.grad / self.gradients[-1].norm()
            each.grad = None
        return float(self.gradients[-1].norm())


def update(folder, groups, *, algorithm=None, max_gap=100.0, budget=None, step=1, max_lag=0, **train):
    """`groups` holds episodes, or just their rewards. Returns the metrics and each update's gradient."""
    groups = [
        [each if hasattr(each, "turns") else trees.simple([5, task], [10 + n] * 3, each) for n, each in enumerate(own)]
        for task, own in enumerate(groups)
    ]
    algorithm = AlgorithmSettings.model_validate(algorithm or {}).resolved(max_lag)
    learner = Descending(tiny.load(folder), LearnerSettings(micro_batch_tokens=budget), Adam(), 1.0)
    learner.gradients = []
    preparer = Preparer(algorithm, EpisodeLimits(SamplingParams(8), 2, 100), TrainedModel(learner, algorithm))
    if algorithm.kl_weight or algorithm.teacher:
        other = EmbeddedSampler(tiny.load(folder, lora={"rank": 2}), str, SamplerSettings())
        preparer.reference = other if algorithm.kl_weight else None
        preparer.teacher_of = (lambda episode: other) if algorithm.teacher else None
    updater = Updater(preparer, TrainSettings(**train), max_lag, max_gap)
    return asyncio.run(updater.step(groups, step, 0.3)) | {"gradients": learner.gradients}


def forked_groups():
    rng = random.Random(0)
    groups = [
        [trees.simple([5, 6, task], rng.choices([7, 8], k=2 + n), rng.random()) for n in range(3)] for task in range(3)
    ]
    for episodes in groups:
        tool = episodes[0].append(trees.segment(1, "tool", [9, 9]))
        episodes[0].append(trees.segment(tool, "policy", [3, 4, 5]))
        episodes[1].append(trees.segment(0, "policy", [4, 4]))
    return groups


@pytest.mark.parametrize(
    "algorithm",
    [
        *({"loss": loss} for loss in LOSSES),
        *({"aggregation": each, "entropy_weight": 0.1} for each in typing.get_args(Aggregation)),
        {"loss": "kl_cov", "cov_share": 0.3},
        {"loss": "clip_cov", "cov_share": 0.3, "cov_bounds": [0, 9]},
        {"kl_weight": 0.5, "importance_sampling": "sequence", "advantage": "tool_token_baseline"},
        {"kl_weight": 0.5, "kl_in": "reward", "advantage": "reinforce_pp", "reject": {"mean_k2": 20}},
        {"loss": "gspo", "importance_sampling": "bypass"},
        {"use": "distill", "teacher": "a/b"},
        {"teacher": "a/b", "distill": "forward_kl", "distill_top_k": 5},
    ],
    ids=str,
)
def test_no_gradient_depends_on_how_the_batch_is_split(model_folder, monkeypatch, algorithm):
    options = {"algorithm": algorithm, "updates_per_step": 2, "epochs_per_step": 2}
    whole = update(model_folder(), forked_groups(), **options)
    monkeypatch.setattr("strop.models.memory.budget.MemoryBudget.head_rows", 2)
    split = update(model_folder(), forked_groups(), budget=1, **options)
    assert split["tokens/computed"] > whole["tokens/computed"] and len(whole["gradients"]) == 4
    assert whole["gradients"][0].any() and whole["drift"] > 0.01, "the weights must move, or every ratio would be 1"
    for ours, theirs in zip(split["gradients"], whole["gradients"], strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm()


def test_an_outage_is_outside_the_baseline_and_groups_are_never_mixed(model_folder):
    metrics = update(model_folder(), [[1, None, 1, 1], [0, 0]])
    assert (metrics["grad_norm"], metrics["tokens/computed"]) == (0, 0)
    assert metrics["logprob_gap/mean"] > 0, "the gap is measured even when nothing is trained"


@pytest.mark.parametrize("aggregation", ["token_mean", "episode_mean", "episode_sum"])
def test_a_skipped_episode_counts_in_the_denominator_and_an_outage_does_not(model_folder, aggregation):
    alone, with_ties, with_outage = (
        update(model_folder(), [[1, 0], *more], algorithm={"aggregation": aggregation})
        for more in ([], [[1, 1]], [[None, None]])
    )
    assert with_ties["tokens/computed"] == alone["tokens/computed"]
    assert with_ties["grad_norm"] == pytest.approx(alone["grad_norm"] / 2)
    assert with_outage["grad_norm"] == pytest.approx(alone["grad_norm"])


@pytest.mark.parametrize("term", [{"entropy_weight": 0.1}, {"kl_weight": 0.1}, {"teacher": "a/b"}])
def test_a_tied_group_is_not_skipped_if_another_term_has_a_gradient(model_folder, term):
    assert update(model_folder(), [[1, 1]], algorithm=term)["grad_norm"] > 0


@pytest.mark.parametrize("loss", ["dro", "kl_cov", "clip_cov"])
def test_a_tied_group_is_not_skipped_by_a_loss_that_needs_all_episodes(model_folder, loss):
    assert update(model_folder(), [[1, 1]], algorithm={"loss": loss})["tokens/computed"] > 0


def test_later_updates_compare_with_the_weights_that_the_step_began_with(model_folder):
    once = update(model_folder(), [[1, 0], [1, 0]])
    assert (once["loss"], once["drift"]) == pytest.approx((0, 0), abs=1e-6)
    for more in ({"updates_per_step": 2}, {"epochs_per_step": 2}):
        assert update(model_folder(), [[1, 0], [1, 0]], **more)["loss"] < -0.01


@pytest.mark.parametrize("algorithm", [{}, {"use": "gspo"}, {"importance_sampling": "token"}])
def test_one_update_on_policy_takes_no_pass_but_its_own(model_folder, monkeypatch, algorithm):
    monkeypatch.delattr(SingleDeviceLearner, "forward")
    assert update(model_folder(), [[1, 0]], algorithm=algorithm)["grad_norm"] > 0


def test_a_gradient_that_is_not_finite_is_skipped_and_three_in_a_row_stop_the_run():
    class Diverging:
        async def step(self, learning_rate):
            return next(norms)

    norms = iter([math.nan, math.inf, 2.0, math.nan, math.nan, math.nan])
    model = TrainedModel(Diverging(), AlgorithmSettings())
    for _ in range(5):
        asyncio.run(model.optimizer_step(0.1))
    metrics = model.take_metrics()
    assert (metrics["updates/skipped"], metrics["grad_norm"], model.take_metrics()["updates/skipped"]) == (4, 2, 0)
    with pytest.raises(RunError, match="3 gradients in a row"):
        asyncio.run(model.optimizer_step(0.1))


def test_a_gap_between_sampler_and_learner_stops_the_run(model_folder):
    with pytest.raises(RunError, match="not the policy that is being trained"):
        update(model_folder(), [[1, 0]], max_gap=1e-3)


def test_a_token_older_than_the_lag_stops_the_run(model_folder):
    with pytest.raises(
        RunError, match=r"version 2 and `rollout\.max_lag` is 1, but this step has tokens of versions 0"
    ):
        update(model_folder(), [[1, 0]], step=3, max_lag=1)


def test_ones_own_advantage_and_loss_are_those_of_a_file(model_folder, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def advantage(groups):\n"
        "    return [[s.reward - sum(o.reward for o in g) / len(g) for s in g] for g in groups]\n"
        "def per_token(groups):\n"
        "    return [[[value] * s.episode.sampled_tokens for s, value in zip(g, own)]\n"
        "            for g, own in zip(groups, advantage(groups))]\n"
        "def loss(tokens):\n"
        "    return -tokens['advantage'] * (tokens['logprob'] - tokens['old_logprob']).exp()\n"
    )
    [expected] = update(model_folder(), forked_groups(), algorithm={"advantage": "dr_grpo"})["gradients"]
    for advantage in ("advantage", "per_token"):
        own = {"advantage": f"{tmp_path}/mine.py:{advantage}", "loss": f"{tmp_path}/mine.py:loss"}
        torch.testing.assert_close(update(model_folder(), forked_groups(), algorithm=own)["gradients"], [expected])


def test_the_docs_new_estimator_takes_one_entry_in_the_registry(model_folder, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/algorithms.md").read_text()
    module = {}
    exec(re.findall(r"(?s)```python\n(.*?)```", page)[-1], module)
    monkeypatch.setitem(ESTIMATORS, "median", module["Median"])
    episodes = [trees.simple([5], [10 + reward], reward) for reward in (0, 1, 5)]
    assert update(model_folder(), [episodes], algorithm={"advantage": "median"})["grad_norm"] > 0
    assert [episode.advantages for episode in episodes] == [[-1], [0], [4]]

    recipe = {"model": "a/b", "data": {"train": "x.jsonl"}, "reward": "math", "algorithm": {"advantage": "median"}}
    with pytest.raises(ValueError, match="median compares the samples of a task"):
        Recipe(**recipe, rollout={"samples_per_task": 1})
    with pytest.raises(ValueError, match="`discount` has no effect"):
        AlgorithmSettings(advantage="median", discount=0.5)
    monkeypatch.setattr(module["Median"], "keys", ("discount",))
    monkeypatch.setattr(module["Median"], "needs_critic", True)
    assert AlgorithmSettings(advantage="median", discount=0.5).needs.critic


@pytest.mark.parametrize(
    ("own", "error", "message"),
    [
        ({"loss": lambda tokens: tokens["logprob"].mean()}, InputError, "a value for each token"),
        ({"loss": lambda tokens: tokens["logprob"] / tokens["advantage"].std()}, InputError, "how the batch is split"),
        ({"loss": lambda tokens: tokens["log_prob"]}, InputError, "KeyError: 'log_prob'"),
        ({"loss": "gpso"}, InputError, "Did you mean 'gspo'"),
        ({"advantage": lambda groups: [1.0, 0.0]}, RunError, "a list for each group"),
        ({"advantage": lambda groups: [[1.0, [1.0, 2.0]]]}, RunError, "one for each of its tokens"),
        ({"advantage": lambda groups: [[1.0, float("nan")]]}, RunError, "finite"),
        ({"advantage": lambda groups: 1 / 0}, RunError, "ZeroDivisionError"),
    ],
)
def test_a_mistake_in_ones_own_advantage_or_loss_is_named(model_folder, own, error, message):
    with pytest.raises(error, match=message):
        update(model_folder(), [[1, 0]], algorithm=own)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_schedules(schedule, rates):
    settings = TrainSettings(learning_rate=1, warmup_steps=2, schedule=schedule)
    assert [settings.rate(step, 5) for step in range(1, 6)] == pytest.approx(rates)
