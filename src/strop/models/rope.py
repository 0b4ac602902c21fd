"""Phi's rotary scaling has two sets of factors, and the longest sequence of a batch decides which one all get.

A token's probability would then depend on its neighbours. So a run gives both sets the values that fit its context.
"""

import json
from pathlib import Path
from typing import Any

_FILE = "pinned_rope.json"


def depends_on_length(config: Any) -> bool:
    return any(kind in str(_parameters(config)) for kind in ("longrope", "dynamic"))


def pin(config: Any, tokens: int | None) -> None:
    parameters = _parameters(config)
    if tokens and parameters.get("rope_type") == "longrope":
        kept = "long" if tokens > parameters["original_max_position_embeddings"] else "short"
        for name in ("factor", "mscale"):
            if f"{kept}_{name}" in parameters:
                parameters[f"short_{name}"] = parameters[f"long_{name}"] = parameters[f"{kept}_{name}"]


def save_pin(config: Any, tokens: int | None, folder: Path) -> None:
    """For an adapter's folder. A whole model's has the pinned values in its configuration."""
    if tokens and _parameters(config).get("rope_type") == "longrope":
        (folder / _FILE).write_text(json.dumps({"tokens": tokens}))


def saved_pin(folder: str | Path) -> int | None:
    return json.loads(file.read_bytes())["tokens"] if (file := Path(folder, _FILE)).is_file() else None


def _parameters(config: Any) -> dict[str, Any]:
    return getattr(config.get_text_config(), "rope_parameters", None) or {}
