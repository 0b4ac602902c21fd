"""The recipe's `agent`, `rollout` and `eval.endpoint`."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from strop.services.http import Url
from strop.settings import Code, LocalPath, OneOrMany, Settings, Typed, refuse_unused

_GATEWAY_KEYS = {"timeout_s", "max_concurrent", "ignore"}
_FUNCTION_KEYS = {*_GATEWAY_KEYS, "on_error", "in_process"}
_KEYS_BY_AGENT = {
    "tool_loop": set(),
    "summary": {"above_tokens"},
    "sliding_window": {"above_tokens"},
    "command": {*_GATEWAY_KEYS, "on_error", "command", "folder"},
    "outside": {*_GATEWAY_KEYS, "host", "port"},
}


class AgentSettings(Settings):
    """The agent that plays each episode: the built-in tool loop, or your own function, command or outside process."""

    short_form: ClassVar[str] = "use"

    use: Code = "tool_loop"
    """The agent: `tool_loop`, `summary` or `sliding_window`, which are built in, or your own function `agent(task,
    policy)` as `agent.py:name`. With `outside`, processes that strop does not start open episodes at its gateway, and
    `command` is implied by the key of that name."""
    above_tokens: PositiveInt | None = None
    """The agents `summary` and `sliding_window` shorten a history that has more tokens than this. If it is not set,
    they leave room for two full turns, or for half of the context if that is less."""
    command: str | None = Field(default=None, min_length=1)
    """A command that `/bin/sh` runs once for each episode, outside the sandbox. It gets the prompt's last message on
    standard input, and its episode's URL and key in the variables that OpenAI's and Anthropic's SDKs read."""
    folder: LocalPath | None = None
    """The working directory of `command`. If it is not set, it is the recipe's folder."""
    host: str = "127.0.0.1"
    """The address on which the gateway listens for outside agents. Any but loopback needs a secret in `STROP_TOKEN`."""
    port: int = Field(default=0, ge=0, lt=2**16)
    """The port on which the gateway listens for outside agents. 0 takes any free one."""
    timeout_s: PositiveFloat | None = None
    """The seconds that your agent may spend on its own work between two turns; waiting for the model does not count.
    If it is not set, an `async def` has no limit, and any other agent has 600."""
    max_concurrent: PositiveInt | None = None
    """How many episodes your agent plays at once, on each of a cluster's workers for agents. If it is not set, a
    command or a plain `def` plays 32, and other agents have no limit."""
    in_process: bool = False
    """Whether to run a plain `def` agent in a thread of the trainer, instead of in a worker process."""
    on_error: Literal["stop", "grade"] = "stop"
    """What happens if your agent fails after a turn, and no truncated turn, wrong call or full context explains it.
    `stop` ends the run with the traceback, and `grade` grades the episode as it stands and counts it in
    `agent/errors`."""
    ignore: Annotated[list[str], OneOrMany] = Field(default_factory=list)
    """Options that the gateway drops from your agent's requests, such as `[temperature]`. Otherwise it refuses a
    request with an option that it cannot honour."""

    @property
    def is_built_in(self) -> bool:
        """Whether the agent is the tool loop, with or without a way to shorten its history."""
        return self.use in ("tool_loop", "summary", "sliding_window")

    @property
    def process_timeout_s(self) -> float:
        """The time limit of an agent in another process. An async function has none unless it is given one."""
        return self.timeout_s or 600.0

    @model_validator(mode="before")
    @classmethod
    def _imply_use_and_folder(cls, value: Any) -> Any:
        """A command runs in its recipe's folder, or in the working directory if it was typed on the command line."""
        if not (isinstance(value, dict) and value.get("command")):
            return value
        default_folder = Path.cwd() if isinstance(value["command"], Typed) else Path()
        use = value.get("use", "tool_loop")
        return value | {
            "use": "command" if use == "tool_loop" else use,
            "folder": value.get("folder") or default_folder,
        }

    @model_validator(mode="after")
    def _refuse_unused_keys(self) -> Self:
        used = _KEYS_BY_AGENT.get(self.use, _FUNCTION_KEYS) if isinstance(self.use, str) else _FUNCTION_KEYS
        unused = self.changed() - used - {"use"}
        refuse_unused(unused & {"above_tokens"}, "unless the agent is `summary` or `sliding_window`")
        refuse_unused(unused, f"on the agent {getattr(self.use, '__name__', self.use)}")
        if self.use == "command" and not self.command:
            raise ValueError("say which command, as in `agent: {command: python agent.py}`")
        return self


class EndpointSettings(Settings):
    """An OpenAI-compatible API that `strop eval` evaluates in place of the model.

    The recipe's agent, tools and rewards still run here, and tokens are counted with the recipe's tokenizer.
    """

    url: Url
    """The API's base URL, such as `http://127.0.0.1:8000/v1`."""
    model: str
    """The name of the model to ask for."""
    api_key_env: str | None = None
    """The name of the environment variable that holds the API's key."""
    timeout_s: PositiveFloat = 600.0
    """The seconds that the API may take for one turn."""
    max_concurrent: PositiveInt = 16
    """How many episodes are played at once."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Fields to add to each request. `null` removes one, as in `{max_tokens: null, max_completion_tokens: 4096}`."""


class RolloutSettings(Settings):
    """How episodes are sampled: the size of a group, the limits on turns and tokens, and the staleness allowed."""

    samples_per_task: PositiveInt = 8
    """The size of a group: how many episodes are sampled for each task."""
    max_turns: PositiveInt = 4
    """The most turns that an episode may have, where a turn is one generation. The last turn's tool calls still run."""
    max_tokens_per_turn: PositiveInt = 256
    """The most tokens that one turn may sample. A turn that is cut short makes no tool call."""
    max_context_tokens: PositiveInt | None = None
    """The most tokens that a turn and its context may have together. If it is not set, it is 4096, or the model's
    limit if that is lower."""
    max_response_tokens: PositiveInt | None = None
    """The most tokens that may follow the prompt, including tool results. An episode that reaches it stops with the
    reason `max_context`."""
    temperature: float = 1.0
    """The sampling temperature, which must be above 0. The learner uses it too, so both have the same distribution."""
    top_p: float = 1.0
    """Any value but 1 is refused, since the learner would train another distribution than was sampled. Evaluation has
    `eval.top_p`."""
    top_k: int = 0
    """Any value but 0 is refused, since the learner would train another distribution than was sampled. Evaluation has
    `eval.top_k`."""
    ignore_eos: bool = False
    """Whether every turn is sampled up to its limit on tokens, past any end-of-sequence token. It is for benchmarks."""
    max_lag: NonNegativeInt = 0
    """The staleness allowed: how many steps older than the learner's weights a trained token may be. Above 0, training
    is asynchronous, and later steps' tasks are rolled out while this step's are still running or being trained on."""
    max_outage_share: float = Field(default=0.25, ge=0, lt=1)
    """The run stops if a greater share of the episodes of a step or an evaluation end in an outage."""

    @model_validator(mode="after")
    def _refuse_untrainable_sampling(self) -> Self:
        if self.temperature < 1e-5:
            raise ValueError("training needs a temperature above 0. For greedy evaluation, set eval.temperature: 0")
        if self.top_p != 1 or self.top_k:
            raise ValueError(
                "top_p and top_k would sample from another distribution than the one that is trained. "
                "They are allowed in evaluation: eval.top_p, eval.top_k"
            )
        return self
