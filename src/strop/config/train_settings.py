"""The recipe's `train` and `eval`: the length of a run, its optimizer and checkpoints, and how it is evaluated."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from strop.agents.settings import EndpointSettings
from strop.settings import Settings

_Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainSettings(Settings):
    """The length of the run, the size of a step, the optimizer and the checkpoints.

    A step collects a group of episodes for each of `tasks_per_step` tasks, and trains on them in `updates_per_step`
    optimizer updates.
    """

    steps: PositiveInt | None = None
    """The length of the run in steps. Set this or `epochs`; with neither, the run is one epoch."""
    epochs: PositiveFloat | None = None
    """The length of the run in epochs. An epoch has as many tasks as there are rows, and the last step may be short."""
    tasks_per_step: PositiveInt = 8
    """The batch size in tasks (prompts). In supervised training, it is the number of conversations in a step."""
    updates_per_step: PositiveInt = 1
    """How many mini-batches a step's episodes are split into, as evenly as they can be. Each is one optimizer
    update."""
    epochs_per_step: PositiveInt = 1
    """How many times a step goes through its mini-batches (PPO epochs)."""
    learning_rate: NonNegativeFloat = 1e-6
    """The learning rate of AdamW, once the warm-up is over."""
    warmup_steps: NonNegativeInt = 0
    """Over this many steps at the start, the learning rate rises linearly."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """What the learning rate does after the warm-up. `linear` and `cosine` lower it towards zero at the run's end."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay of AdamW."""
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    """The decay rates of AdamW's two moments."""
    max_grad_norm: PositiveFloat | None = 1.0
    """The gradient is clipped to this norm. `null` turns clipping off."""
    max_logprob_gap: PositiveFloat | None = None
    """The largest sampler-learner (training-inference) mismatch: a larger mean difference between their
    log-probabilities stops the run. If it is not set, it is 0.001 in fp32 and 0.1 in bf16."""
    checkpoint_every_steps: PositiveInt = 10
    """A checkpoint is written after each interval of this many steps, and at the end of the run."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints are kept."""

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give `steps` or `epochs`, not both. An override can clear one: train.steps=null")
        return self

    def tasks_left(self, rows: int, step: int = 0, position: int = 0) -> int:
        """Return how many tasks a run on this many rows still trains on, if `step` steps have used `position` tasks."""
        if self.steps:
            return max(self.steps - step, 0) * self.tasks_per_step
        total = math.ceil(round((self.epochs or 1) * rows, 6))  # unrounded, 1.1 epochs of 100 rows would be 111 tasks
        return max(total - position, 0)

    def rate(self, step: int, last_step: int) -> float:
        """Return the learning rate of a step. Steps count from 1, and neither the first nor the last gets zero."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        progress = (step - 1 - self.warmup_steps) / (last_step - self.warmup_steps)
        factors = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
        return self.learning_rate * factors[self.schedule]


class EvalSettings(Settings):
    """How the model is evaluated on `data.eval`. If that is set, training evaluates at step 0 and at the end."""

    every_steps: PositiveInt | None = None
    """Training also evaluates after each interval of this many steps."""
    samples_per_task: PositiveInt = 1
    """How many episodes are played for each task. Several give pass@k for k = 1, 2, 4 and so on."""
    temperature: NonNegativeFloat | None = None
    """The sampling temperature, where 0 is greedy decoding. If it is not set, it is `rollout.temperature`."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """Tokens are sampled from the likeliest ones whose probabilities add up to this."""
    top_k: NonNegativeInt = 0
    """Tokens are sampled from this many of the likeliest ones, and 0 means from all."""
    max_tasks: PositiveInt | None = None
    """Evaluates on a random sample of this many tasks instead of on all. The sample is the same for every seed."""
    pass_reward: float = 1.0
    """The reward from which an episode counts as a pass."""
    endpoint: EndpointSettings | None = None
    """For `strop eval`, an API to evaluate in place of the recipe's model."""
