"""The classes of verl and VerlTool that users' files build on."""

import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, ConfigDict


class _Schema(BaseModel):
    model_config = ConfigDict(extra="allow")


class OpenAIFunctionPropertySchema(_Schema):
    type: Any = None
    description: str | None = None
    enum: list[Any] | None = None


class OpenAIFunctionParametersSchema(_Schema):
    type: str = "object"
    properties: dict[str, OpenAIFunctionPropertySchema] = {}
    required: list[str] = []


class OpenAIFunctionSchema(_Schema):
    name: str
    description: str = ""
    parameters: OpenAIFunctionParametersSchema = OpenAIFunctionParametersSchema()
    strict: bool = False


class OpenAIFunctionToolSchema(_Schema):
    type: str = "function"
    function: OpenAIFunctionSchema


class ToolResponse(BaseModel):
    text: str | None = None
    image: list[Any] | None = None
    video: list[Any] | None = None

    def is_empty(self) -> bool:
        return not (self.text or self.image or self.video)

    def is_text_only(self) -> bool:
        return bool(self.text) and not (self.image or self.video)


class BaseTool:
    tool_schema: Any = None

    def __init__(self, config: dict[str, Any], tool_schema: Any = None) -> None:
        self.config, self.tool_schema = config, tool_schema
        self.tool_schema = tool_schema or self.get_openai_tool_schema()
        if self.tool_schema is None:
            raise ValueError(f"{type(self).__name__} has no `tool_schema`")
        self.name = self.tool_schema.function.name

    def get_openai_tool_schema(self) -> Any:
        return self.tool_schema

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[str, ToolResponse]:
        return instance_id or str(uuid.uuid4()), ToolResponse()

    async def calc_reward(self, instance_id: str, **kwargs: Any) -> float:
        return 0.0

    async def release(self, instance_id: str, **kwargs: Any) -> None:
        pass


@dataclass(frozen=True)
class FunctionTool:
    name: str
    fn: Callable[..., Any]
    tool_schema: OpenAIFunctionToolSchema


FUNCTION_TOOL_REGISTRY: dict[str, FunctionTool] = {}


def function_tool(name: Any = None, *, schema: Any = None) -> Any:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        from transformers.utils.chat_template_utils import get_json_schema

        own = OpenAIFunctionToolSchema.model_validate(schema or json.loads(json.dumps(get_json_schema(function))))
        own.function.name = name if isinstance(name, str) else function.__name__
        FUNCTION_TOOL_REGISTRY[own.function.name] = FunctionTool(own.function.name, function, own)
        return function

    return register(name) if callable(name) else register


class BaseInteraction:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config, self.name = config, config.get("name", "interaction_agent")

    async def start_interaction(self, instance_id: str | None = None, **kwargs: Any) -> str:
        return instance_id or str(uuid.uuid4())

    async def calculate_score(self, *args: Any, **kwargs: Any) -> float:
        return 0.0

    async def finalize_interaction(self, *args: Any, **kwargs: Any) -> None:
        pass


class ActionTool:
    """VerlTool's `BaseTool`."""

    tool_type = "base"

    def __init__(self, num_workers: int = 1) -> None:
        self.num_workers = num_workers
        self.env_cache: dict[str, Any] = {}

    def has_env(self, trajectory_id: str) -> bool:
        return trajectory_id in self.env_cache

    def load_env(self, trajectory_id: str) -> Any:
        new = {"trajectory_id": trajectory_id, "metadata": {"turns": 0}, "previous_obs": []}
        return self.env_cache.get(trajectory_id, new)

    def save_env(self, trajectory_id: str, env: Any) -> None:
        self.env_cache[trajectory_id] = env

    def delete_env(self, trajectory_id: str) -> None:
        self.env_cache.pop(trajectory_id, None)

    def update_env(
        self, trajectory_id: str, env: Any, action: Any, is_valid: bool, extra_field: Any, observation: Any, **more: Any
    ) -> None:
        env["metadata"]["turns"] += 1
        seen = {"action": action, "is_valid": is_valid, "observation": observation, "extra_field": extra_field}
        env["previous_obs"].append(seen | more)

    def maybe_cleanup_env(self, trajectory_ids: list[str], actions: list[str], extra_fields: list[Any]) -> None:
        for id, extra in zip(trajectory_ids, extra_fields, strict=True):
            if extra.get("is_last_step"):
                self.delete_env(id)

    def get_observations(self: Any, trajectory_ids: list[str], actions: list[str], extra_fields: list[Any]) -> Any:
        results = map(self.conduct_action, trajectory_ids, actions, extra_fields)
        return tuple(map(list, zip(*results, strict=True)))


def unchanged(decorated: Any) -> Any:
    """For decorators that only trace or register."""
    return decorated
