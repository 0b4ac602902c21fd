"""The recipe: everything that a run is told. Most sections are defined beside what they configure."""

import itertools
import math
import os
from collections.abc import Iterator
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from strop.agents.settings import AgentSettings, EndpointSettings, RolloutSettings
from strop.agents.user import UserSettings, user_settings
from strop.algorithms.settings import AlgorithmSettings
from strop.chat.settings import ChatSettings, ToolFormat
from strop.config import recipe_files
from strop.config.cluster import ClusterSettings
from strop.data.tasks import DataSettings
from strop.learning.learner import LearnerSettings
from strop.models.settings import ModelSettings
from strop.reporting.trackers import TrackerSettings
from strop.rewards.built_in import reward_settings
from strop.rewards.reward import RewardSettings
from strop.sampling.sampler import SamplerSettings, ScorerSettings
from strop.sandbox.settings import SandboxSettings
from strop.settings import LocalPath, OneOrMany, Settings
from strop.tools.built_in import tool_settings
from strop.tools.provider import ToolSettings

_Beta = Annotated[float, Field(ge=0, lt=1)]


class TrainSettings(Settings):
    steps: PositiveInt | None = None
    epochs: PositiveFloat | None = None
    tasks_per_step: PositiveInt = 8
    updates_per_step: PositiveInt = 1
    epochs_per_step: PositiveInt = 1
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

    def tasks_left(self, rows: int, step: int = 0, position: int = 0) -> int:
        """How many tasks the run still trains on, if its first `step` steps used `position` of them."""
        if self.steps:
            return max(self.steps - step, 0) * self.tasks_per_step
        return max(math.ceil(round((self.epochs or 1) * rows, 6)) - position, 0)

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
    endpoint: EndpointSettings | None = None


class Recipe(Settings):
    """Its keys are described in docs/recipes.md."""

    model: ModelSettings
    data: DataSettings
    tools: Annotated[list[Annotated[ToolSettings, tool_settings]], OneOrMany] = Field(default_factory=list)
    tool_format: ToolFormat = "auto"
    sandbox: SandboxSettings = Field(default_factory=SandboxSettings)
    chat: ChatSettings = Field(default_factory=ChatSettings)
    reward: Annotated[list[Annotated[RewardSettings, reward_settings]], OneOrMany] = Field(default_factory=list)
    agent: AgentSettings = Field(default_factory=AgentSettings)
    user: Annotated[UserSettings | None, user_settings] = None
    algorithm: AlgorithmSettings = Field(default_factory=AlgorithmSettings)
    rollout: RolloutSettings = Field(default_factory=RolloutSettings)
    train: TrainSettings = Field(default_factory=TrainSettings)
    eval: EvalSettings = Field(default_factory=EvalSettings)
    sampler: SamplerSettings = Field(default_factory=SamplerSettings)
    learner: LearnerSettings = Field(default_factory=LearnerSettings)
    scorers: Annotated[list[ScorerSettings], OneOrMany] = Field(default_factory=list)
    cluster: ClusterSettings | None = None
    trackers: Annotated[list[TrackerSettings], OneOrMany] = Field(default_factory=list)
    device: str = Field(default="auto", pattern=r"^(auto|cpu|(cuda|mps|npu|xpu)(:\d+)?)$")
    output: LocalPath = Field(default_factory=lambda: os.path.abspath("runs/default"), min_length=1)
    seed: int = Field(default=0, ge=0, lt=2**63)

    @classmethod
    def load(cls, source: str | os.PathLike[str], *overrides: str) -> Self:
        """Reads a YAML file, a built-in recipe or a run's. Overrides are written `train.steps=5`."""
        return recipe_files.load(cls, source, overrides)

    @property
    def samples_per_task(self) -> int:
        return 1 if self.algorithm.is_supervised else self.rollout.samples_per_task

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        algorithm, episodes = self.algorithm, self.train.tasks_per_step * self.samples_per_task
        algorithm.check_rollout(self.samples_per_task, self.rollout.max_lag)
        if not self.reward and algorithm.uses_rewards:
            raise ValueError("reward: this key is required, except with `algorithm: sft` or `algorithm: distill`")
        if not self.reward and self.data.eval and not algorithm.is_supervised:
            raise ValueError("`data.eval` needs a `reward` to grade by. Distillation only reports it")
        if algorithm.resolved().credit == "remax" and any(reward.per == "group" for reward in self.reward):
            raise ValueError("remax grades its greedy episode alone, which a reward with `per: group` cannot do")
        if algorithm.parts and any(reward.weight != 1 for reward in self.reward):
            raise ValueError("gdpo takes its weights from algorithm.parts, so a reward's `weight` would have no effect")
        if self.train.updates_per_step > episodes:
            raise ValueError(f"train.updates_per_step is more than a step's {episodes} episodes")
        if self.tool_format != "auto" and self.agent.is_built_in and not (self.tools or algorithm.is_supervised):
            raise ValueError("tool_format is set, but there are no tools. Add `tools`, or set tool_format=auto")
        if self.eval.changed() and not self.data.eval:
            raise ValueError("`eval` has settings, but `data.eval` names nothing to evaluate on")
        if idle := next(itertools.chain(self._idle_keys(), self._misplaced(), self._beyond_the_agent()), None):
            raise ValueError(idle)
        return self

    @property
    def plays(self) -> bool:
        """Whether it samples any episode."""
        return bool(self.reward) or not self.algorithm.is_supervised

    @property
    def samples_in_process(self) -> bool:
        """Whether the sampler runs in the driver's own process, on the learner's tensors."""
        return self.sampler.use == "embedded" and not self.cluster

    @property
    def tasks_ahead(self) -> int:
        """How many tasks are played beyond a step's own. Without half a step to spare, no group could overtake."""
        tasks, max_lag = self.train.tasks_per_step, self.rollout.max_lag
        return max_lag * tasks - (tasks // 2 if max_lag > 1 else 0)

    @property
    def has_reported_reward(self) -> bool:
        return any(reward.use == "reported" for reward in self.reward)

    def _beyond_the_agent(self) -> Iterator[str]:
        use = self.agent.use
        if self.has_reported_reward and use != "outside":
            yield "the reward `reported` is for `agent: outside`"
        if use == "outside" and self.cluster and self.cluster.agents:
            yield "outside agents need one gateway, so remove cluster.agents"

    def _misplaced(self) -> Iterator[str]:
        learner, cluster, algorithm = self.learner, self.cluster, self.algorithm
        frozen = [teacher.path for teacher in algorithm.teacher] + [self.model.path] * bool(algorithm.kl_weight)
        for scorer in (each for each in self.scorers if each.model not in frozen):
            yield f"scorers: {scorer.model} is neither a teacher nor the reference of `algorithm.kl_weight`"
        if not self.plays and self.sampler.use != "embedded":
            yield "sampler has no effect on this supervised run"
        if "weight_sync" in self.sampler.changed() and self.samples_in_process:
            yield "sampler.weight_sync has no effect here: the sampler reads the learner's own tensors"
        if not cluster:
            if "use" in learner.changed():
                yield f"learner: {learner.use} runs on ranks. Set cluster.learners, or learner=native"
            for key in sorted(learner.changed() - {"micro_batch_tokens", "activation_checkpointing", "offload"}):
                yield f"learner.{key} has no effect without `cluster`. For one rank, add `cluster: {{}}`"
            return
        if cluster.learners % (learner.shard_ranks or 1):
            yield "learner.shard_ranks must divide cluster.learners"
        if cluster.learners % learner.max_context_ranks or learner.max_context_ranks.bit_count() > 1:
            yield "learner.max_context_ranks must be a power of two that divides cluster.learners"
        if self.device not in ("auto", "cuda", "cpu"):
            yield "on a cluster, Ray chooses the GPUs. Set `device` to auto, cuda or cpu"
        if cluster.colocate is False and not (cluster.samplers or self.sampler.is_running) and self.plays:
            yield "nothing would sample: set cluster.samplers, or cluster.colocate"
        uses = {
            "samplers": self.plays and not self.sampler.is_running,
            "colocate": self.plays and not self.sampler.is_running,
            "gpus_per_sampler": cluster.samplers and self.sampler.use != "embedded",
            "release_communicators": cluster.samplers and self.sampler.use == "embedded",
            "scorers": set(frozen) - {scorer.model for scorer in self.scorers},
            "agents": self.plays,
            "tools": self.plays and self.tools,
            "rewards": self.reward,
        }
        for key in sorted(key for key in cluster.changed() & uses.keys() if not uses[key]):
            yield f"cluster.{key} has no effect on this recipe"

    def _idle_keys(self) -> Iterator[str]:
        data, algorithm = self.data, self.algorithm
        if "teacher_field" in data.changed() and not any(teacher.name for teacher in algorithm.teacher):
            yield "data.teacher_field has no effect unless teachers have a `name`"
        if not algorithm.is_supervised:
            for key in sorted(data.changed() & {"messages_field", "thinking_field"}):
                yield f"data.{key} is for `strop sft`"
            if any(source.kind == "run" for source in (*data.train, *data.eval)):
                yield "data: the episodes of a run are data for `strop sft`"
            return
        if self.reward and not data.eval:
            yield "in supervised training a reward only grades `data.eval`, which is not set"
        idle = [f"rollout.{key}" for key in self.rollout.changed() & {"samples_per_task", "max_lag"}]
        idle += ["data.max_prompt_tokens"] * bool(data.max_prompt_tokens and not self.reward)
        idle += ["train.max_logprob_gap"] * bool(self.train.max_logprob_gap)
        if not self.reward:  # no episode is ever played
            idle += [f"rollout.{key}" for key in self.rollout.changed() - {"max_context_tokens"}]
            idle += [f"eval.{key}" for key in self.eval.changed() - {"every_steps", "max_tasks"}]
            idle += ["agent"] * bool(self.agent.changed()) + ["user"] * bool(self.user)
        for key in sorted(idle):
            yield f"{key} has no effect on this supervised run"


class ServedRecipe(Recipe):
    """Serving plays episodes with the settings of `rollout` and `eval`, even if training had no use for them."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        return self
