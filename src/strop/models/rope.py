"""Phi's rotary scaling has two sets of factors, and the longest sequence of a batch decides which one all get.

A token's probability would then depend on its neighbours. So a run with a long context has the long ones throughout.
"""

import json
from pathlib import Path
from typing import Any

_FILE = "pinned_rope.json"


def depends_on_length(config: Any) -> bool:
    return any(kind in str(_parameters(config)) for kind in ("longrope", "dynamic"))


def pin(config: Any, tokens: int | None) -> None:
    """Up to the original length, transformers takes the short factors by itself."""
    if _is_long(parameters := _parameters(config), tokens):
        parameters |= {name: parameters[name.replace("short_", "long_")] for name in parameters if "short_" in name}


def save_pin(config: Any, tokens: int | None, folder: Path) -> None:
    """For an adapter's folder. A whole model's has the pinned values in its configuration."""
    if _is_long(_parameters(config), tokens):
        (folder / _FILE).write_text(json.dumps({"tokens": tokens}))


def _is_long(parameters: dict[str, Any], tokens: int | None) -> bool:
    return parameters.get("rope_type") == "longrope" and (tokens or 0) > parameters["original_max_position_embeddings"]


def saved_pin(folder: str | Path) -> int | None:
    return json.loads(file.read_bytes())["tokens"] if (file := Path(folder, _FILE)).is_file() else None


def _parameters(config: Any) -> dict[str, Any]:
    return getattr(config.get_text_config(), "rope_parameters", None) or {}
