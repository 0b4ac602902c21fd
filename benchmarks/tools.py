"""Rollouts with slow tools, against the same engine in lock step: python benchmarks/tools.py

32 episodes have four turns of 32 tokens, and wait for a simulated tool between turns. In lock step, as in trainers that
batch by turn, no episode starts a turn until all tools have answered.
"""

import argparse
import asyncio
import math
import random
import time

import torch
from transformers import AutoTokenizer
from workloads import Workload

from strop.models.model import Model
from strop.models.settings import ModelSettings
from strop.sampling.embedded.sampler import EmbeddedSampler
from strop.sampling.sampler import SamplerSettings, SamplingParams

WORKLOAD, TURNS, RESULT_TOKENS = Workload(tasks=4, samples_per_task=8, prompt_tokens=32, new_tokens=32), 4, 4
EPISODES = WORKLOAD.tasks * WORKLOAD.samples_per_task


def delay(rng: random.Random) -> float:
    """Lognormal, with a median of 1 s and a sigma of 1.5, capped at 30 s."""
    return min(rng.lognormvariate(0, 1.5), 30)


def delays(seed: int | None) -> list[list[float]]:
    rng = random.Random(seed)
    draws = [[delay(rng) for _ in range(TURNS - 1)] for _ in range(EPISODES)]
    return draws if seed is not None else [[0.0] * (TURNS - 1)] * EPISODES


async def rollout(
    sampler: EmbeddedSampler, prompts: list[list[int]], waits: list[list[float]], lock_step: bool
) -> float:
    barrier = asyncio.Barrier(EPISODES if lock_step else 1)

    async def episode(number: int) -> None:
        ids = list(prompts[number // WORKLOAD.samples_per_task])
        with sampler.session(TURNS * WORKLOAD.new_tokens) as generate:
            for turn in range(TURNS):
                ids += (await generate(ids, SamplingParams(WORKLOAD.new_tokens, number))).ids
                if turn < TURNS - 1:
                    await asyncio.sleep(waits[number][turn])
                    await barrier.wait()
                    ids += range(100, 100 + RESULT_TOKENS)

    await sampler.release()
    started = time.perf_counter()
    await asyncio.gather(*map(episode, range(EPISODES)))
    return time.perf_counter() - started


async def main(seeds: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(WORKLOAD.model)
    prompts = tokenizer.apply_chat_template(WORKLOAD.prompts(1), add_generation_prompt=True, return_dict=False)
    model = Model(ModelSettings(path=WORKLOAD.model), torch.device("cpu"), len(tokenizer))
    sampler = EmbeddedSampler(model, tokenizer.decode, SamplerSettings())
    print(f"{'delays':10}{'strop, s':>10}{'lock step, s':>14}{'ratio':>7}{'slowest tools, s':>18}")
    ratios = []
    for seed in [None, *range(seeds)]:
        waits = delays(seed)
        free, locked = [await rollout(sampler, prompts, waits, lock_step) for lock_step in (False, True)]
        ratios += [locked / free] * (seed is not None)
        name = "none" if seed is None else f"seed {seed}"
        print(f"{name:10}{free:10.1f}{locked:14.1f}{locked / free:7.2f}{max(map(sum, waits)):18.1f}", flush=True)
    print(f"geometric mean of the ratio with delays: {math.prod(ratios) ** (1 / len(ratios)):.2f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    asyncio.run(main(parser.parse_args().seeds))
