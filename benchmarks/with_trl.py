"""A workload on TRL's GRPOTrainer."""

import random
import time
from typing import Any

from workloads import LEARNING_RATE, MODEL, Workload


def step_times(workload: Workload, steps: int, folder: str, micro_batch: int = 4, **settings: Any) -> list[float]:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    times: list[float] = []

    class Timer(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.started = time.perf_counter()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            times.append(time.perf_counter() - self.started)

    def reward(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {workload.new_tokens}
        return [random.random() for _ in completion_ids]

    # TRL's defaults of bf16 and activation checkpointing are both much slower on a CPU.
    fastest = {"bf16": False, "activation_checkpointing": False, "optim": "adamw_torch_fused"}
    config = GRPOConfig(
        output_dir=folder,
        use_cpu=True,
        model_init_kwargs={"dtype": "float32"},
        max_steps=steps,
        learning_rate=LEARNING_RATE,
        num_generations=workload.samples_per_task,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=workload.tasks * workload.samples_per_task // micro_batch,
        max_completion_length=workload.new_tokens,
        generation_kwargs={"min_new_tokens": workload.new_tokens},
        beta=0.0,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **(fastest | settings),
    )
    data = Dataset.from_dict({"prompt": workload.prompts(steps)})
    GRPOTrainer(MODEL, reward_funcs=reward, args=config, train_dataset=data, callbacks=[Timer()]).train()
    return times
