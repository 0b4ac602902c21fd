import asyncio
import itertools
import math
import threading
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.runs import metrics, steps

import strop
from strop.data.tasks import _shuffled
from strop.errors import RewardError, RunError
from strop.runs import checkpoints
from strop.runs.checkpoints import Progress
from strop.runs.folder import RunFolder
from strop.sampling.embedded.sampler import EmbeddedSampler
from strop.training.rollout_queue import RolloutQueue


def take_all(delays, per_step, max_lag):
    """Each step's tasks, as (number, lag). A task takes as many turns of the event loop as its delay."""
    version = 0

    async def play(number, delay):
        started = version
        for _ in range(delay):
            await asyncio.sleep(0)
        return number, started

    train, rollout = {"tasks_per_step": per_step}, {"max_lag": max_lag}
    recipe = strop.Recipe(model="a/b", data={"train": "x.jsonl"}, reward="math", train=train, rollout=rollout)

    async def main():
        nonlocal version
        queue, taken = RolloutQueue(play, enumerate(delays), per_step, recipe.tasks_ahead, max_lag), []
        for version, left in enumerate(range(len(delays), 0, -per_step)):
            groups = await queue.take(min(per_step, left), version, left)
            taken.append([(number, version - started) for number, started in groups])
        return taken

    return asyncio.run(main())


@given(st.lists(st.sampled_from([1, 2, 10, 200]), min_size=1, max_size=40), st.integers(1, 5), st.integers(0, 4))
def test_every_task_is_taken_once_within_the_lag_and_a_checkpoint_knows_which_are_left(delays, per_step, max_lag):
    taken, progress = take_all(delays, per_step, max_lag), Progress()
    assert sorted(number for step in taken for number, _ in step) == list(range(len(delays)))
    assert max(lag for step in taken for _, lag in step) <= max_lag
    for count, step in enumerate(taken, 1):
        progress = progress.after(number for number, _ in step)
        left = sorted(number for later in taken[count:] for number, _ in later)
        assert [number for number, _ in progress.unused(delays)] == left


def test_a_slow_group_is_overtaken_until_it_is_due():
    delays = [1] * 40
    delays[0] = 500
    taken = take_all(delays, 4, 2)
    assert [number for number, _ in taken[0] + taken[1]] == list(range(1, 9)) and (0, 2) in taken[2]


def order():
    """The answers of the first epoch's tasks."""
    return [str(number) for number in itertools.islice(_shuffled(range(12), "0/0"), 12)]


def lags(episode):
    return [episode.step - 1 - version for turn in episode.turns for version, _ in turn.versions]


def test_episodes_go_on_across_updates_and_no_token_is_too_old_after_a_resume(recipe):
    async def agent(task, policy):
        messages = [*policy.prompt, await policy.chat(policy.prompt), {"role": "user", "content": "More"}]
        while task["answer"] == order()[0] and len(metrics(run)) < held_until_step:
            await asyncio.sleep(0.01)
        await policy.chat(messages)

    async def reward(episode):
        if held_until_step == math.inf and metrics(run):
            raise ZeroDivisionError
        return sum(episode.turns[0].ids)

    run, held_until_step = Path(recipe["output"]), math.inf
    recipe |= {"agent": agent, "reward": reward, "train": {"epochs": 2, "tasks_per_step": 2, "learning_rate": 0.01}}
    recipe["rollout"] |= {"max_lag": 2, "samples_per_task": 2}
    del recipe["data"]["eval"]
    with pytest.raises(RewardError):
        strop.train(recipe)
    saved = checkpoints.choose(RunFolder(run), None).progress
    assert 0 in saved.pending
    held_until_step = saved.step + 2
    episodes = list(strop.load_episodes(strop.train(recipe)))
    assert Counter(episode.group for episode in episodes) == dict.fromkeys(range(24), 2)
    assert Counter(episode.task["answer"] for episode in episodes) == {str(n): 4 for n in range(12)}
    assert max(lag for episode in episodes for lag in lags(episode)) == 2
    assert [lags(episode) for episode in episodes if episode.group == 0] == [[2, 0]] * 2
    assert all(line["logprob_gap/max"] < 1e-3 for line in metrics(run))
    assert metrics(run)[held_until_step]["importance/mean"] != pytest.approx(1, abs=1e-3)


def test_a_turn_that_an_update_interrupts_has_a_span_for_each_version(recipe):
    async def agent(task, policy):
        # The second task's prompt takes many passes, so it is in mid-turn when the first task ends.
        await policy.chat([{"role": "user", "content": "x" * 150 * (next(started) // 2)}])

    started = itertools.count()
    recipe["rollout"] = {"max_lag": 1, "samples_per_task": 2, "max_tokens_per_turn": 60, "ignore_eos": True}
    recipe["sampler"] = {"max_batch_tokens": 8}
    del recipe["data"]["eval"]
    run = strop.train(steps(recipe, 2, tasks_per_step=1) | {"agent": agent})
    spans = [episode.turns[0].versions for episode in strop.load_episodes(run, step=2)]
    assert [0, 1] in [[version for version, _ in each] for each in spans]
    assert metrics(run)[1]["logprob_gap/max"] < 1e-3 and metrics(run)[1]["tokens/recomputed"] > 0


def test_calls_go_on_while_a_checkpoint_is_written(recipe, monkeypatch):
    def slow_checksum(path):  # simulated: the disk is done only once a reward has got further
        saving.set()
        waits.append(graded.wait(5))
        return 0

    async def reward(episode):
        if episode.task["answer"] not in order()[:3]:
            while not saving.is_set():
                await asyncio.sleep(0.01)
            graded.set()
        return len(episode.reply)

    saving, graded, waits = threading.Event(), threading.Event(), []
    monkeypatch.setattr(checkpoints, "_checksum", slow_checksum)
    recipe["rollout"] |= {"max_lag": 1, "ignore_eos": True}
    recipe["sampler"] = {"max_batch_tokens": 4096}
    del recipe["data"]["eval"]
    strop.train(steps(recipe, 2) | {"reward": {"use": reward, "max_concurrent": 99}})
    assert waits and all(waits)


def test_a_sampler_that_is_not_the_policy_is_caught_when_every_token_is_stale(recipe, monkeypatch):
    real = EmbeddedSampler.generate

    async def at_another_temperature(self, ids, params, reservation=None):  # simulated
        own = params if reservation else type(params)(params.max_tokens, temperature=3.0)
        return await real(self, ids, own, reservation)

    monkeypatch.setattr(EmbeddedSampler, "generate", at_another_temperature)
    recipe["rollout"] |= {"max_lag": 1, "ignore_eos": True}
    with pytest.raises(RunError, match="not the policy that is being trained"):
        strop.train(recipe)
    assert metrics(recipe["output"])[-1]["step"] == 1
