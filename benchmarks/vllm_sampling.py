"""The sampling of `grouped`, beside a vLLM server on this machine: python benchmarks/vllm_sampling.py PORT

The two take turns on the same prompts, and both return log-probabilities.
"""

import argparse
import asyncio
import json
import statistics
import time
import urllib.request

import torch
from transformers import AutoTokenizer
from workloads import WORKLOADS

from strop.models.model import Model
from strop.models.settings import ModelSettings
from strop.sampling.embedded.sampler import EmbeddedSampler
from strop.sampling.sampler import SamplerSettings, SamplingParams

WORKLOAD = WORKLOADS["grouped"]


def with_vllm(port: int, prompts: list[list[int]]) -> list[int]:
    body = {"prompt": prompts, "n": WORKLOAD.samples_per_task, "max_tokens": WORKLOAD.new_tokens, "ignore_eos": True}
    body |= {"temperature": 1.0, "logprobs": 0, "return_token_ids": True}
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(urllib.request.Request(url, json.dumps(body).encode(), headers), timeout=600) as response:
        return [len(choice["token_ids"]) for choice in json.load(response)["choices"]]


async def with_strop(sampler: EmbeddedSampler, prompts: list[list[int]]) -> list[int]:
    await sampler.release()  # as after an update, so that packing the weights counts
    requests = enumerate(prompts * WORKLOAD.samples_per_task)
    turns = await asyncio.gather(
        *(sampler.generate(ids, SamplingParams(WORKLOAD.new_tokens, seed)) for seed, ids in requests)
    )
    return [len(turn.ids) for turn in turns]


async def main(port: int, rounds: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(WORKLOAD.model)
    prompts = tokenizer.apply_chat_template(WORKLOAD.prompts(rounds), add_generation_prompt=True, return_dict=False)
    model = Model(ModelSettings(path=WORKLOAD.model), torch.device("cpu"), len(tokenizer))
    sampler, ratios = EmbeddedSampler(model, tokenizer.decode, SamplerSettings()), []
    for start in range(0, len(prompts), WORKLOAD.tasks):
        started = time.perf_counter()
        theirs = with_vllm(port, batch := prompts[start : start + WORKLOAD.tasks])
        between = time.perf_counter()
        assert theirs == await with_strop(sampler, batch)
        vllm_s, strop_s = between - started, time.perf_counter() - between
        ratios.append(vllm_s / strop_s)
        print(f"vLLM {vllm_s:.1f} s, strop {strop_s:.1f} s", flush=True)
    print(f"vLLM takes {statistics.median(ratios):.2f} times as long (the median)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("port", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    asyncio.run(main(options.port, options.rounds))
