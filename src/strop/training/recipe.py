"""The recipe: everything that a run is told. Most sections are defined beside what they configure."""

import math
import os
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from strop.agents.settings import AgentSettings, RolloutSettings
from strop.algorithms.settings import AlgorithmSettings
from strop.chat.settings import ChatSettings, ToolFormat
from strop.data.tasks import DataSettings
from strop.learning.learner import LearnerSettings
from strop.models.settings import ModelSettings
from strop.rewards.grader import RewardSettings
from strop.sampling.sampler import SamplerSettings
from strop.settings import LocalPath, OneOrMany, Settings
from strop.tools.toolbox import ToolSettings
from strop.training import recipe_files

_Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainSettings(Settings):
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    tasks_per_step: PositiveInt = 8
    updates_per_step: PositiveInt = 1
    learning_rate: NonNegativeFloat = 1e-6
    warmup_steps: NonNegativeInt = 0
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    weight_decay: NonNegativeFloat = 0.0
    betas: tuple[_Beta, _Beta] = (0.9, 0.999)
    max_grad_norm: PositiveFloat | None = 1.0
    max_logprob_gap: PositiveFloat | None = None
    checkpoint_every_steps: PositiveInt = 10
    keep_checkpoints: PositiveInt = 2

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("give `steps` or `epochs`, not both. An override can clear one: train.steps=null")
        return self

    def total_tasks(self, rows: int, step: int = 0, position: int = 0) -> int:
        """How many tasks the whole run trains on, if its first `step` steps took `position` of them."""
        if self.steps:
            return position + max(self.steps - step, 0) * self.tasks_per_step
        return max(position, math.ceil(round((self.epochs or 1) * rows, 6)))

    def rate(self, step: int, last_step: int) -> float:
        """The learning rate. Steps count from 1, and none has a rate of zero."""
        if step <= self.warmup_steps:
            return self.learning_rate * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (last_step - self.warmup_steps)
        shares = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * shares[self.schedule]


class EvalSettings(Settings):
    every_steps: PositiveInt | None = None
    samples_per_task: PositiveInt = 1
    temperature: NonNegativeFloat | None = None
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: NonNegativeInt = 0
    max_tasks: PositiveInt | None = None
    pass_reward: float = 1.0


class Recipe(Settings):
    """Its keys are described in docs/recipes.md."""

    model: ModelSettings
    data: DataSettings
    tools: Annotated[list[ToolSettings], OneOrMany] = Field(default_factory=list)
    tool_format: ToolFormat = "auto"
    chat: ChatSettings = Field(default_factory=ChatSettings)
    reward: Annotated[list[RewardSettings], OneOrMany] = Field(min_length=1)
    agent: AgentSettings = Field(default_factory=AgentSettings)
    algorithm: AlgorithmSettings = Field(default_factory=AlgorithmSettings)
    rollout: RolloutSettings = Field(default_factory=RolloutSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    sampler: SamplerSettings = Field(default_factory=SamplerSettings)
    learner: LearnerSettings = Field(default_factory=LearnerSettings)
    device: str = Field(default="auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    output: LocalPath = Field(default_factory=lambda: os.path.abspath("runs/default"), min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**63)

    @classmethod
    def load(cls, source: str | os.PathLike[str], *overrides: str) -> Self:
        """Reads a YAML file, a built-in recipe or a run's. Overrides are written `train.steps=5`."""
        return recipe_files.load(cls, source, overrides)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        episodes = self.train.tasks_per_step * self.rollout.samples_per_task
        if self.rollout.samples_per_task < 2:
            raise ValueError("GRPO compares the samples of a task, so rollout.samples_per_task must be at least 2")
        if self.train.updates_per_step > episodes:
            raise ValueError(f"train.updates_per_step is more than a step's {episodes} episodes")
        if self.tool_format != "auto" and not self.tools:
            raise ValueError("tool_format is set, but there are no tools. Add `tools`, or set tool_format=auto")
        if self.eval.model_dump() != EvalSettings().model_dump() and not self.data.eval:
            raise ValueError("`eval` has settings, but `data.eval` names nothing to evaluate on")
        return self
