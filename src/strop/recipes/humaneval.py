"""HumanEval's functions to write, and HumanEvalFix's to repair."""

from collections.abc import Iterator
from typing import Any

from strop.data.sources import read


def functions(source: str = "openai/openai_humaneval") -> Iterator[dict[str, Any]]:
    """Yield HumanEval's tasks, with their hidden tests in the form that the reward `code_tests` takes."""
    for row in read(source, split="test"):
        yield {
            "prompt": f"Complete this function.\n\n```python\n{row['prompt'].strip()}\n```",
            # Some tests use the prompt's helpers, which must be the prompt's and not the policy's.
            "tests": f"{row['prompt']}\n{row['test']}",
            "entry_point": row["entry_point"],
            "answer": row["prompt"] + row["canonical_solution"],
        }


def repairs(source: str = "bigcode/humanevalpack", held_out: bool = False) -> Iterator[dict[str, Any]]:
    """Yield HumanEvalFix's bugs as small repositories, for the reward `workspace_tests`. Every fourth is held out."""
    for number, row in enumerate(read(source, "python", "test")):
        if (number % 4 == 0) != held_out:
            continue
        name = row["entry_point"]
        path = f"library/{name}.py"
        imported = f"from library.{name} import {name}"
        yield {
            "prompt": f"`{name}` does not do what its docstring says. `python examples.py` tries a few cases.",
            "files": {
                "library/__init__.py": "",
                path: row["prompt"] + row["buggy_solution"],
                "examples.py": f"from library.{name} import *\n{row.get('example_test', '')}",
            },
            "tests": f"{row['prompt']}\n{imported}\n{row['test']}\ncheck({name})\n",
            "answer": {path: row["prompt"] + row["canonical_solution"]},
        }
