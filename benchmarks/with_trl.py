"""A workload on TRL's GRPOTrainer."""

import random
import time
from typing import Any

from workloads import LEARNING_RATE, Span, Workload


def step_spans(workload: Workload, steps: int, folder: str, micro_batch: int = 4, **settings: Any) -> list[Span]:
    import torch
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    on_gpu = workload.device != "cpu"
    torch.backends.cuda.enable_cudnn_sdp(False)  # it makes a new plan for every length, which slows sampling
    spans: list[Span] = []

    class Timer(TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            self.started = time.time()

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            if on_gpu:
                torch.cuda.synchronize()
            spans.append((self.started, time.time()))

    def reward(completion_ids: list[list[int]], **kwargs: Any) -> list[float]:
        assert {len(ids) for ids in completion_ids} == {workload.new_tokens}
        return [random.random() for _ in completion_ids]

    # TRL's defaults of bf16 and activation checkpointing are both much slower on a CPU.
    fastest = {"bf16": on_gpu, "activation_checkpointing": False, "optim": "adamw_torch_fused"}
    config = GRPOConfig(
        output_dir=folder,
        use_cpu=not on_gpu,
        model_init_kwargs={"dtype": "bfloat16" if on_gpu else "float32"},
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
    GRPOTrainer(workload.model, reward_funcs=reward, args=config, train_dataset=data, callbacks=[Timer()]).train()
    return spans
