"""The recipe's `algorithm`, and which of its settings go together."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from strop.algorithms.presets import PRESETS
from strop.errors import did_you_mean
from strop.settings import Code, OneOrMany, PathOrHubId, Settings

Aggregation = Literal["token_mean", "token_sum", "episode_mean", "episode_sum", "constant"]
Estimator = Literal["k1", "k2", "k3", "abs", "k1+", "k3+", "abs+"]
Rejection = Literal[
    "token_k1", "token_k2", "token_k3", "max_k2", "max_k3",
    "sum_k1", "sum_k2", "sum_k3", "mean_k1", "mean_k2", "mean_k3",
]  # fmt: skip

TOKEN_BASELINES = ("token_baseline", "tool_token_baseline")
_GROUP_CREDITS = (
    "grpo", "dr_grpo", "rloo", "reinforce_pp_baseline", "opo", "gpg", "pass_at_k", "gdpo", *TOKEN_BASELINES
)  # fmt: skip
_ON_POLICY_CREDITS = {
    "remax": "compares samples with a greedy episode of the same weights",
    **dict.fromkeys(TOKEN_BASELINES, "weighs each token by its gradient under the weights that sampled it"),
}
_CLIPPING_LOSSES = ("clip", "gspo", "cispo", "dppo_tv", "dppo_kl", "geo_mean", "clip_cov")

# A key applies only if another has one of these values, or with None, if it is set at all.
_DEPENDS_ON: dict[str, tuple[str, tuple[str, ...] | None]] = {
    "discount": ("credit", ("gae", "reinforce_pp")),
    **dict.fromkeys(("gae_lambda", "critic"), ("credit", ("gae",))),
    "parts": ("credit", ("gdpo",)),
    **dict.fromkeys(("clip_low", "clip_high"), ("loss", _CLIPPING_LOSSES)),
    "dual_clip": ("loss", ("clip", "dppo_tv", "dppo_kl")),
    **dict.fromkeys(("tau_positive", "tau_negative"), ("loss", ("sapo",))),
    "cov_share": ("loss", ("clip_cov", "kl_cov")),
    "cov_bounds": ("loss", ("clip_cov",)),
    "trust_weight": ("loss", ("kl_cov", "dro")),
    "constant_tokens": ("aggregation", ("constant",)),
    **dict.fromkeys(("kl_estimator", "kl_in", "kl_target"), ("kl_weight", None)),
    "kl_horizon_episodes": ("kl_target", None),
    "overlong_share": ("overlong_penalty", None),
    "correction_cap": ("correction", ("auto", "token", "sequence")),
    **dict.fromkeys(("distill", "distill_weight"), ("teacher", None)),
    "distill_estimator": ("distill", ("reverse_kl",)),
    "distill_top_k": ("distill", ("forward_kl",)),
}


def applies(key: str, values: dict[str, Any]) -> bool:
    """Whether a key has an effect beside these values."""
    other, wanted = _DEPENDS_ON.get(key, (None, None))
    return not other or (values.get(other) in wanted if wanted else bool(values.get(other)))


@dataclass(frozen=True)
class Needs:
    """What an algorithm needs of a run. Nothing outside `algorithms/` decides by an algorithm's name."""

    sampling: bool
    critic: bool
    reference: bool
    greedy_baseline: bool


class CriticSettings(Settings):
    learning_rate: PositiveFloat = 1e-5
    clip: PositiveFloat = 0.5
    warmup_steps: NonNegativeInt = 0
    """In which only the critic learns."""


class TeacherSettings(Settings):
    short_form: ClassVar[str] = "path"

    path: PathOrHubId = Field(min_length=1)
    name: str | None = None
    """What rows call it."""


class AlgorithmSettings(Settings):
    """As the recipe wrote it. `resolved` fills in the preset."""

    short_form: ClassVar[str] = "use"

    use: str = "grpo"

    credit: Code = "grpo"
    discount: float = Field(default=1.0, gt=0, le=1)
    gae_lambda: float = Field(default=1.0, ge=0, le=1)
    critic: CriticSettings = Field(default_factory=CriticSettings)
    parts: dict[str, float] = Field(default_factory=dict)
    refill_rounds: NonNegativeInt = 0
    overlong_penalty: NonNegativeFloat = 0.0
    overlong_share: float = Field(default=0.2, gt=0, le=1)

    loss: Code = "clip"
    clip_low: float = Field(default=0.2, gt=0, le=1)
    clip_high: PositiveFloat = 0.2
    dual_clip: float | None = Field(default=3.0, gt=1)
    tau_positive: PositiveFloat = 1.0
    tau_negative: PositiveFloat = 1.05
    cov_share: float = Field(default=2e-4, gt=0, le=1)
    cov_bounds: tuple[float, float] = (1.0, 5.0)
    trust_weight: PositiveFloat = 0.1
    aggregation: Aggregation | None = None
    constant_tokens: PositiveInt | None = None
    entropy_weight: NonNegativeFloat = 0.0

    kl_weight: NonNegativeFloat = 0.0
    kl_in: Literal["loss", "reward"] = "loss"
    kl_estimator: Estimator | None = None
    kl_target: PositiveFloat | None = None
    kl_horizon_episodes: PositiveInt = 10_000

    correction: Literal["auto", "none", "token", "sequence", "bypass"] = "auto"
    correction_cap: PositiveFloat = 2.0
    reject: dict[Rejection, PositiveFloat | tuple[PositiveFloat, PositiveFloat]] = Field(default_factory=dict)

    teacher: Annotated[list[TeacherSettings], OneOrMany] = Field(default_factory=list)
    distill: Literal["reverse_kl", "forward_kl"] = "reverse_kl"
    distill_estimator: Estimator = "k1+"
    distill_top_k: PositiveInt = 32
    distill_weight: PositiveFloat = 1.0

    def resolved(self, max_lag: int = 0) -> Self:
        values = dict(self) | {key: value for key, value in PRESETS[self.use].items() if key not in self._given}
        by_episode = values["loss"] in ("gspo", "sapo", "geo_mean")
        values["aggregation"] = values["aggregation"] or ("episode_mean" if by_episode else "token_mean")
        values["kl_estimator"] = values["kl_estimator"] or ("k3" if self.kl_in == "loss" else "k1")
        if self.correction == "auto" and max_lag:
            values["correction"] = "token"
        return self.model_copy(update=values)

    @property
    def needs(self) -> Needs:
        credit = self.resolved().credit
        return Needs(not self.is_supervised, credit == "gae", bool(self.kl_weight), credit == "remax")

    @property
    def is_supervised(self) -> bool:
        return self.use == "sft"

    @property
    def uses_rewards(self) -> bool:
        return self.resolved().credit not in ("none", "constant")

    @property
    def compares_samples(self) -> bool:
        return self.resolved().credit in _GROUP_CREDITS

    def check_rollout(self, samples_per_task: int, max_lag: int) -> None:
        own = self.resolved()
        if samples_per_task < 2 and (self.compares_samples or own.refill_rounds):
            what = f"the credit {own.credit}" if self.compares_samples else "algorithm.refill_rounds"
            raise ValueError(
                f"{what} compares the samples of a task, so rollout.samples_per_task must be at least 2. "
                "The algorithms ppo, reinforce_pp and remax work with one."
            )
        if max_lag and own.credit in _ON_POLICY_CREDITS:
            raise ValueError(
                f"the credit {own.credit} {_ON_POLICY_CREDITS[str(own.credit)]}, so rollout.max_lag must be 0"
            )
        if "correction_cap" in self._given and self.correction == "auto" and not max_lag:
            raise ValueError("algorithm.correction_cap has no effect without a lag. Set algorithm.correction: token")

    @property
    def _given(self) -> set[str]:
        return self.model_fields_set | self.changed()  # Python can change a section in place

    @pydantic.model_serializer(mode="wrap")
    def _as_written(self, dump: pydantic.SerializerFunctionWrapHandler) -> dict[str, Any]:
        """With its defaults written out, a stored recipe would overrule any other preset that it is later given."""
        return {key: value for key, value in dump(self).items() if key == "use" or key in self._given}

    @pydantic.field_validator("use")
    @classmethod
    def _is_a_preset(cls, use: str) -> str:
        if use not in PRESETS:
            raise ValueError(f"there is no algorithm {use!r}. {did_you_mean(use, PRESETS)}")
        return use

    @pydantic.model_validator(mode="after")
    def _all_apply(self) -> Self:
        own = self.resolved()
        if self.is_supervised and (extra := self._given - {"use", "aggregation", "constant_tokens"}):
            raise ValueError(f"`{min(extra)}` has no effect on supervised training")
        if own.credit == "none" and (extra := self._given & {"loss", "clip_low", "clip_high", "dual_clip"}):
            raise ValueError(f"`{min(extra)}` has no effect with the credit none: the teacher's term is all the loss")
        for key in sorted(self._given & _DEPENDS_ON.keys()):
            other = key
            while other in _DEPENDS_ON:
                other, values = _DEPENDS_ON[other]
                if not (getattr(own, other) in values if values else getattr(own, other)):
                    raise ValueError(f"`{key}` has no effect unless `{other}` is {' or '.join(values or ['set'])}")
        if problem := _problem(own):
            raise ValueError(problem)
        return self


def _problem(own: AlgorithmSettings) -> str | None:
    names = [teacher.name for teacher in own.teacher]
    shapes_rewards = own.refill_rounds or own.overlong_penalty or own.kl_in == "reward"
    problems = {
        "distillation needs a `teacher`": own.credit == "none" and not own.teacher,
        "each of several teachers needs a `name` of its own": len(names) > 1 and len(set(names) - {None}) < len(names),
        "gdpo needs `parts`: the reward's parts, each with its weight": own.credit == "gdpo" and not own.parts,
        f"the credit {own.credit} reads no reward, so refilling, the overlong penalty and a KL in the reward "
        "have no effect": shapes_rewards and not own.uses_rewards,
        "`correction: bypass` works through a loss's ratio, which reinforce and distillation lack. Use `token`": (
            own.correction == "bypass" and (own.loss == "reinforce" or own.teacher)
        ),
        "a k1 in `reject` takes [low, high] of the ratio, and the others take one number": any(
            not (isinstance(bound, tuple) and bound[0] < bound[1]) if name.endswith("k1") else isinstance(bound, tuple)
            for name, bound in own.reject.items()
        ),
        "in a loss, the gradient of k1 knows nothing of the other model. Use k1+": (
            own.distill_estimator == "k1" or (own.kl_estimator == "k1" and own.kl_in == "loss")
        ),
        "`cov_bounds` is [low, high]": own.cov_bounds[0] >= own.cov_bounds[1],
    }
    return next((problem for problem, is_present in problems.items() if is_present), None)
