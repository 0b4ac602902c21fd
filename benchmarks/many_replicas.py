"""The real loop, runner, chat template and pool, over SIMULATED replicas and a SIMULATED learner.

    python benchmarks/many_replicas.py [EPISODES [REPLICAS]]

A replica takes a fixed time for a turn, and has a prefix cache without a limit. Nothing here says how fast a GPU is.
"""

import asyncio
import itertools
import logging
import random
import resource
import sys
import tempfile
import time
from functools import partial

import torch

import strop
from strop.learning.learner import Output
from strop.runs.folder import RunFolder
from strop.runtime import session
from strop.runtime.local import LocalLauncher
from strop.sampling.pool.pool import Pool, ReplicaSet
from strop.sampling.sampler import Generation, Usage

TURNS, TURN_S, SAMPLES, BLOCK = 4, 5.0, 8, 16
WORDS = "river stone market winter engine paper garden signal harbour candle".split()  # noqa: SIM905


class Tally:
    def __init__(self):
        self.prefilled = self.sessions = self.most_sessions = self.own_s = 0


class SimulatedReplica:
    shares_device = False

    def __init__(self, name, encode, tally):
        self.name, self._encode, self._tally, self._cached = name, encode, tally, set()

    def _cache(self, ids):
        """Returns how many were there already."""
        key, known = 0, 0
        for start in range(0, len(ids) - BLOCK + 1, BLOCK):
            key = hash((key, *ids[start : start + BLOCK]))
            known += BLOCK * (key in self._cached)
            self._cached.add(key)
        return known

    async def generate(self, ids, params, session):
        started = time.thread_time()
        self._tally.prefilled += len(ids) - self._cache(ids)
        sampled = tuple(self._encode(f"{text(params.seed, 30)} <look>{params.seed % 10**6}</look>"))
        self._cache([*ids, *sampled])
        self._tally.own_s += time.thread_time() - started
        await asyncio.sleep(TURN_S)
        return Generation(sampled, (-1.0,) * len(sampled), (0,) * len(sampled), "length")

    async def release(self, until_weight_sync=False):
        return Usage()

    async def end_session(self, session):
        pass

    async def check(self):
        pass

    aclose = check


class SimulatedLearner:
    async def forward(self, batch, *_):
        logprobs = -torch.ones(sum(each.sampled_tokens for each in batch.episodes))
        return Output({"logprob": logprobs, "loss": logprobs}, 0, 0)

    forward_backward = forward

    async def step(self, learning_rate):
        return 1.0

    async def save(self, folder):
        pass

    async def peak_memory(self):
        return {"host": 0}


def simulated(tally, count, round_robin):
    turns = itertools.count()

    class Counted(Pool):
        def _move(self, session, home):
            tally.sessions += bool(home) - bool(session.home)
            tally.most_sessions = max(tally.most_sessions, tally.sessions)
            super()._move(session, home)

        async def _ask(self, session, ids, work):
            if round_robin:
                self._move(session, self._awake[next(turns) % len(self._awake)])
            return await super()._ask(session, ids, work)

    class Simulated(LocalLauncher):
        def learner(self, model_class, trained):
            return SimulatedLearner()

        def embedded_sampler(self, trained):
            async def make(name):
                return SimulatedReplica(name, codec.encode, tally)

            codec, makers = (
                self.plan.prompts.codec,
                {str(number): partial(make, str(number)) for number in range(count)},
            )
            return Counted(ReplicaSet(lambda: makers), None, codec.decode, 60)

    return Simulated


def text(seed, words):
    return " ".join(random.Random(seed).choices(WORDS, k=words))


async def look(number: int) -> str:
    """Look something up."""
    return text(number, 80)


async def reward(episode):
    return len(episode.reply) % 2


def main(episodes=10_000, replicas=256):
    logging.disable(logging.WARNING)
    tasks = int(episodes) // SAMPLES
    for routing in ("by prefix", "round robin"):
        session.LocalLauncher = simulated(tally := Tally(), int(replicas), routing == "round robin")
        recipe = {
            "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
            "data": {"train": lambda: [{"prompt": text(number, 300)} for number in range(tasks)]},
            "tools": {"use": look, "max_concurrent": 100_000, "timeout_s": 600},
            "tool_format": "tags",
            "reward": {"use": reward, "timeout_s": 600},
            "rollout": {"samples_per_task": SAMPLES, "max_turns": TURNS},
            "train": {"steps": 1, "tasks_per_step": tasks},
        }
        with tempfile.TemporaryDirectory() as folder:
            started = time.process_time()
            [line] = RunFolder(strop.train(recipe | {"output": folder})).metrics()
        own_ms = 1000 * (time.process_time() - started - tally.own_s) / line["episodes"]
        print(
            f"{routing}: {line['episodes']:,} episodes of {line['turns/mean']:g} turns, "
            f"{tally.most_sessions:,} at once, in {line['time/step_s']:.0f} s; "
            f"{own_ms:.1f} ms of CPU each; {tally.prefilled:,} tokens prefilled; "
            f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.1f} GB"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
