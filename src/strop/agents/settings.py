"""The recipe's `agent`, `rollout` and `eval.endpoint`."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from strop.services.http import Url
from strop.settings import Code, LocalPath, OneOrMany, Settings, Typed

_OF_OWN = {"timeout_s", "max_concurrent", "ignore"}
_KEYS = {
    "tool_loop": set(),
    "summary": {"above_tokens"},
    "sliding_window": {"above_tokens"},
    "command": {*_OF_OWN, "on_error", "command", "folder"},
    "outside": {*_OF_OWN, "host", "port"},
}
_OF_A_FUNCTION = {*_OF_OWN, "on_error", "in_process"}


class AgentSettings(Settings):
    short_form: ClassVar[str] = "use"

    use: Code = "tool_loop"
    above_tokens: PositiveInt | None = None
    command: str | None = Field(default=None, min_length=1)
    folder: LocalPath | None = None
    host: str = "127.0.0.1"
    port: int = Field(default=0, ge=0, lt=2**16)
    timeout_s: PositiveFloat | None = None
    max_concurrent: PositiveInt | None = None
    in_process: bool = False
    on_error: Literal["stop", "grade"] = "stop"
    ignore: Annotated[list[str], OneOrMany] = Field(default_factory=list)

    @property
    def is_built_in(self) -> bool:
        return self.use in ("tool_loop", "summary", "sliding_window")

    @property
    def limit_s(self) -> float:
        """An async function has none unless it is given one."""
        return self.timeout_s or 600.0

    @model_validator(mode="before")
    @classmethod
    def _by_its_command(cls, value: Any) -> Any:
        if not (isinstance(value, dict) and value.get("command")):
            return value
        folder = value.get("folder") or (Path.cwd() if isinstance(value["command"], Typed) else Path())
        use = value.get("use", "tool_loop")
        return value | {"use": "command" if use == "tool_loop" else use, "folder": folder}

    @model_validator(mode="after")
    def _applicable(self) -> Self:
        own = _KEYS.get(self.use, _OF_A_FUNCTION) if isinstance(self.use, str) else _OF_A_FUNCTION
        if "above_tokens" in (idle := self.changed() - own - {"use"}):
            raise ValueError("`above_tokens` is for the agents `summary` and `sliding_window`")
        if idle:
            raise ValueError(f"`{min(idle)}` has no effect on the agent {getattr(self.use, '__name__', self.use)}")
        if self.use == "command" and not self.command:
            raise ValueError("say which, as in `agent: {command: python agent.py}`")
        return self


class EndpointSettings(Settings):
    url: Url
    model: str
    api_key_env: str | None = None
    timeout_s: PositiveFloat = 600.0
    max_concurrent: PositiveInt = 16
    options: dict[str, Any] = Field(default_factory=dict)


class RolloutSettings(Settings):
    samples_per_task: PositiveInt = 8
    max_turns: PositiveInt = 4
    max_tokens_per_turn: PositiveInt = 256
    max_context_tokens: PositiveInt | None = None
    max_response_tokens: PositiveInt | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    ignore_eos: bool = False
    max_lag: NonNegativeInt = 0
    max_outage_share: float = Field(default=0.25, ge=0, lt=1)

    @model_validator(mode="after")
    def _trainable(self) -> Self:
        if self.temperature <= 0:
            raise ValueError("training needs a temperature above 0. For greedy evaluation, set eval.temperature: 0")
        if self.top_p != 1 or self.top_k:
            raise ValueError(
                "top_p and top_k would sample from another distribution than the one that is trained. "
                "They are allowed in evaluation: eval.top_p, eval.top_k"
            )
        return self
