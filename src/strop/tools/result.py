"""What a tool returns."""

import dataclasses
import json
import math
from typing import Any


@dataclasses.dataclass(frozen=True)
class ToolResult:
    text: str = ""
    """What the policy sees."""
    _: dataclasses.KW_ONLY
    reward: float | None = None
    """Added to the episode's reward, and reported as the part `tool/NAME`."""
    done: bool = False
    """Ends the episode, with the stop reason `tool_ended`."""


def as_result(value: Any, max_chars: int) -> tuple[ToolResult, bool]:
    """Any return value as a result of bounded size, and whether its text was cut."""
    result = value if isinstance(value, ToolResult) else ToolResult(value)
    text = _as_text(result.text)
    cut = len(text) - max_chars
    if cut > 0:
        text = f"{text[:max_chars]}\n[{cut:,} more characters cut]"
    # Text read with surrogateescape would otherwise break the tokenizer.
    text = text.encode(errors="replace").decode()
    try:
        reward = None if result.reward is None else float(result.reward)
    except (TypeError, ValueError):
        reward = math.nan  # the trainer reports it as the bug that it is, rather than showing it to the policy
    return ToolResult(text, reward=reward, done=bool(result.done)), cut > 0


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, dict | list | tuple):
        try:
            return json.dumps(value, ensure_ascii=False, default=str)
        except (TypeError, ValueError):
            return str(value)
    return "" if value is None else str(value)
