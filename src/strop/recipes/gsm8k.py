"""GSM8K's worked solutions as conversations, in which each `<<48/2=24>>` becomes a call of the calculator."""

import json
import re
from collections.abc import Iterator
from typing import Any

from strop.data.sources import read

_ANNOTATION = re.compile(r"<<([^<>=]+)=([^<>=]+)>>")


def solutions(source: str = "openai/gsm8k") -> Iterator[dict[str, Any]]:
    """Yield a conversation for each solution. `source` is the dataset on the hub, or a file of its rows."""
    for row in read(source, "main"):
        messages = [{"role": "user", "content": row["question"]}]
        *steps, end = _ANNOTATION.split(row["answer"])
        for text, expression, result in zip(steps[::3], steps[1::3], steps[2::3], strict=True):
            call = {"function": {"name": "calculator", "arguments": json.dumps({"expression": expression})}}
            messages += [
                {"role": "assistant", "content": text, "tool_calls": [call]},
                {"role": "tool", "content": result},
            ]
        yield {"messages": [*messages, {"role": "assistant", "content": end}]}
