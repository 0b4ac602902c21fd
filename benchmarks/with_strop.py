"""A workload on strop, through its public names and with its default settings."""

import json
import random
from typing import Any

from workloads import LEARNING_RATE, MODEL, Workload

import strop


def step_times(workload: Workload, steps: int, folder: str, **settings: Any) -> list[float]:
    def reward(episode: strop.Episode) -> float:
        assert episode.sampled_tokens == workload.new_tokens
        return random.random()

    rollout = {"samples_per_task": workload.samples_per_task, "max_tokens_per_turn": workload.new_tokens}
    recipe = {
        "model": MODEL,
        "data": {"train": lambda: [{"prompt": prompt} for prompt in workload.prompts(steps)]},
        "reward": reward,
        "rollout": rollout | {"ignore_eos": True},
        "train": {"steps": steps, "tasks_per_step": workload.tasks, "learning_rate": LEARNING_RATE},
        "device": "cpu",
        "output": folder,
    }
    lines = (strop.train(recipe | settings) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["time/step_s"] for line in lines]
