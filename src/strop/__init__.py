"""strop trains language models to use tools, by reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strop.api import evaluate, train
    from strop.config.recipe import Recipe
    from strop.episodes.episode import Episode
    from strop.errors import Outage
    from strop.runs.episodes import load_episodes
    from strop.tools.result import ToolResult

__all__ = ["Episode", "Outage", "Recipe", "ToolResult", "evaluate", "load_episodes", "train"]

# Names load on first use, so that workers and `strop --help` never wait for torch.
_HOMES = {
    "Episode": "episodes.episode",
    "Outage": "errors",
    "Recipe": "config.recipe",
    "ToolResult": "tools.result",
    "evaluate": "api",
    "load_episodes": "runs.episodes",
    "train": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'strop' has no attribute {name!r}")
    return getattr(importlib.import_module(f"strop.{_HOMES[name]}"), name)
