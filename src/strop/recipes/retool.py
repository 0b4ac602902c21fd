"""ReTool's demonstrations, whose code and output are inline, as conversations with function calls."""

import re
from collections.abc import Iterator
from typing import Any

from strop.data.sources import read

_RUN = re.compile(r"<code>\s*(?:```python)?(.*?)(?:```)?\s*</code>\s*<interpreter>(.*?)</interpreter>", re.S)
_ANSWER_TAG = re.compile("</?answer>")


def demonstrations(source: str = "JoeYing/ReTool-SFT") -> Iterator[dict[str, Any]]:
    """Yield a conversation for each demonstration. `source` is the dataset on the hub, or a file of its rows."""
    for row in read(source):
        asked, solution = (_ANSWER_TAG.sub("", message["content"]) for message in row["messages"])
        # What comes before the question explains the inline tags, which function calls replace.
        messages: list[dict[str, Any]] = [{"role": "user", "content": asked.rpartition("*user question:*")[2].strip()}]
        *steps, end = map(str.strip, _RUN.split(solution))
        for text, code, output in zip(steps[::3], steps[1::3], steps[2::3], strict=True):
            call = {"function": {"name": "code_interpreter", "arguments": {"code": code}}}
            messages += [
                {"role": "assistant", "content": text, "tool_calls": [call]},
                {"role": "tool", "content": output},
            ]
        yield {"messages": [*messages, {"role": "assistant", "content": end}]}
