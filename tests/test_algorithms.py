import asyncio
import json
from pathlib import Path

import pytest
import torch
from support import tiny, trees

from strop.algorithms import credit, losses
from strop.algorithms.settings import AlgorithmSettings
from strop.errors import RunError
from strop.learning.learner import LearnerSettings
from strop.learning.native import NativeLearner
from strop.learning.optimizer import Adam
from strop.training.recipe import TrainSettings
from strop.training.update import Updater

VERL = json.loads((Path(__file__).parent / "data" / "verl_values.json").read_text())
MASK = torch.tensor(VERL["inputs"]["mask"]).bool()


def masked(values):
    return torch.tensor(values)[MASK]


def test_grpo_matches_verl():
    rewards = VERL["inputs"]["reward"]
    ours = torch.tensor([value for start in (0, 4, 8) for value in credit.grpo(rewards[start : start + 4])])
    torch.testing.assert_close(ours[:, None].expand_as(MASK)[MASK], masked(VERL["grpo"]), atol=1e-4, rtol=0)


def test_the_clipped_loss_its_gradient_and_the_kl_match_verl():
    logprob = masked(VERL["inputs"]["logprob"]).requires_grad_()
    tokens = {
        "logprob": logprob,
        "old_logprob": masked(VERL["inputs"]["old_logprob"]),
        "advantage": masked(VERL["grpo"]),
    }
    loss = losses.policy_loss(AlgorithmSettings(clip_high=0.28), tokens)["loss"].mean()
    loss.backward()
    assert loss.item() == pytest.approx(VERL["clipped"]["loss"], abs=1e-5)
    torch.testing.assert_close(logprob.grad, masked(VERL["clipped"]["grad"]), atol=1e-5, rtol=0)
    kl = losses.kl(logprob.detach(), masked(VERL["inputs"]["ref_logprob"]))
    torch.testing.assert_close(kl, masked(VERL["k3"]), atol=1e-4, rtol=0)


@pytest.mark.parametrize("rewards", [[0.1] * 7, [0.7], []])
def test_ties_get_exactly_zero(rewards):
    assert credit.grpo(rewards) == [0.0] * len(rewards)


def test_extreme_logprobs_give_finite_gradients():
    logprob = torch.tensor([-120.0, -1.0], requires_grad=True)
    other = torch.tensor([-1.0, -120.0])
    tokens = {"logprob": logprob, "raw_logprob": logprob, "reference_logprob": other, "old_logprob": other}
    losses.policy_loss(AlgorithmSettings(kl_weight=1), tokens | {"advantage": -torch.ones(2)})["loss"].sum().backward()
    assert logprob.grad.isfinite().all()


def update(folder, rewards, max_gap=100.0, updates=1):
    groups = [
        [trees.simple([5, task], [10 + n] * 3, each) for n, each in enumerate(own)] for task, own in enumerate(rewards)
    ]
    learner = NativeLearner(tiny.load(folder), LearnerSettings(), Adam(), 1.0)
    return asyncio.run(Updater(learner, None, AlgorithmSettings(), updates, max_gap).step(groups, 0.01))


def test_an_outage_is_outside_the_baseline_and_groups_are_never_mixed(model_folder):
    metrics = update(model_folder(), [[1, None, 1, 1], [0, 0]])
    assert (metrics["grad_norm"], metrics["tokens/computed"], metrics["groups/tied"]) == (0, 0, 2)
    assert metrics["logprob_gap/mean"] > 0, "the gap is measured even when nothing is trained"


def test_a_skipped_episode_counts_in_the_denominator_and_an_outage_does_not(model_folder):
    alone, with_ties, with_outage = (update(model_folder(), [[1, 0], *more]) for more in ([], [[1, 1]], [[None, None]]))
    assert with_ties["tokens/computed"] == alone["tokens/computed"]
    assert with_ties["grad_norm"] == pytest.approx(alone["grad_norm"] / 2)
    assert with_outage["grad_norm"] == pytest.approx(alone["grad_norm"])


def test_later_updates_compare_with_the_weights_that_sampled(model_folder):
    assert update(model_folder(), [[1, 0], [1, 0]])["loss"] == pytest.approx(0, abs=1e-6)  # every ratio is 1
    assert update(model_folder(), [[1, 0], [1, 0]], updates=2)["loss"] < -0.01


def test_a_gap_between_sampler_and_learner_stops_the_run(model_folder):
    with pytest.raises(RunError, match="not the policy that is being trained"):
        update(model_folder(), [[1, 0]], max_gap=1e-3)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [("constant", [0.5, 1, 1, 1, 1]), ("linear", [0.5, 1, 1, 2 / 3, 1 / 3]), ("cosine", [0.5, 1, 1, 0.75, 0.25])],
)
def test_schedules(schedule, rates):
    settings = TrainSettings(learning_rate=1, warmup_steps=2, schedule=schedule)
    assert [settings.rate(step, 5) for step in range(1, 6)] == pytest.approx(rates)
