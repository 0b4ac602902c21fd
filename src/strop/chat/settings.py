"""The recipe's `chat` and `tool_format`."""

from typing import Any, Literal

from pydantic import Field

from strop.settings import LocalPath, Settings

ToolFormat = Literal[
    "auto",
    "hermes",
    "qwen3_coder",
    "llama3",
    "mistral",
    "glm",
    "harmony",
    "deepseek",
    "kimi",
    "tags",
    "torl",
    "search-r1",
    "sql",
]


class ChatSettings(Settings):
    template: LocalPath | None = None
    """A Jinja file to use instead of the model's own template."""
    template_args: dict[str, Any] = Field(default_factory=dict)
    reasoning: Literal["template", "keep", "strip"] = "template"
    """What later turns see of earlier reasoning."""
