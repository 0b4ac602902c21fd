"""A data source is a file, or a function that yields rows. For supervised training, a row has `messages`."""

import json
from pathlib import Path


def conversations():
    """Yield each solved problem as a conversation. strop writes its tool call in the recipe's `tool_format`."""
    for line in Path(__file__).with_name("solved.jsonl").read_text().splitlines():
        problem = json.loads(line)
        arguments = json.dumps({"expression": problem["expression"]})
        call = {"function": {"name": "calculator", "arguments": arguments}}
        # The loss is on the assistant's messages only.
        messages = [
            {"role": "user", "content": problem["prompt"]},
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "content": problem["answer"]},
            {"role": "assistant", "content": f"The answer is {problem['answer']}."},
        ]
        yield {"messages": messages}
