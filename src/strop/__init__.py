"""strop trains language models to use tools, by reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from strop.episodes.episode import Episode
    from strop.errors import Outage
    from strop.runs.episodes import load_episodes
    from strop.tools.result import ToolResult
    from strop.training.commands import evaluate, train
    from strop.training.recipe import Recipe

__all__ = ["Episode", "Outage", "Recipe", "ToolResult", "evaluate", "load_episodes", "train"]

# Names load on first use, so that workers and `strop --help` never wait for torch.
_HOMES = {
    "Episode": "episodes.episode",
    "Outage": "errors",
    "Recipe": "training.recipe",
    "ToolResult": "tools.result",
    "evaluate": "training.commands",
    "load_episodes": "runs.episodes",
    "train": "training.commands",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'strop' has no attribute {name!r}")
    return getattr(importlib.import_module(f"strop.{_HOMES[name]}"), name)
