"""Writes the recipe, and says what became of each key."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from strop.compat.importing.keys import Keys
from strop.compat.importing.launch import of_overrides, of_script
from strop.compat.importing.recipe import recipe
from strop.config import recipe_files
from strop.config.recipe import Recipe
from strop.durable import write_text
from strop.errors import InputError, shorten
from strop.reporting.terminal import printable

_WIDTH = 120


def import_verl(words: Sequence[str], output: Path, accepts_unsupported: bool) -> None:
    """`words` are a script and its arguments, or overrides."""
    if output.exists():
        raise InputError(f"{output} exists already. Choose a new name, or remove it.")
    has_script = "=" not in words[0] or Path(words[0]).is_file()
    launch = of_script(Path(words[0]), words[1:]) if has_script else of_overrides(words)
    keys, folder = Keys(launch.values), output.resolve().parent
    try:
        made = _plain(recipe(keys, launch), folder)
    except InputError as error:
        is_in_script = has_script and str(error).startswith("line ")
        raise InputError(f"{Path(words[0]).name} {error}" if is_in_script else str(error)) from None
    report = keys.report()
    for key, value, verdict in sorted(report, key=lambda each: each[2].kind.swapcase()):
        print(printable(f"{verdict.kind:12} {key}={shorten(value, 40)}: {verdict.text}"))
    left_out = [key for key, _, verdict in report if verdict.kind == "UNSUPPORTED"]
    if left_out and not accepts_unsupported:
        raise InputError(
            f"No recipe was written. Without these keys, something else would be learned: {', '.join(left_out)}. "
            "Change them, or add --accept-unsupported."
        )
    text = "".join(f"# Left out, though it changes what is learned: {key}\n" for key in left_out)
    text += "".join(_section(key, value) for key, value in made.items())
    try:
        recipe_files.validate(Recipe, made, folder)
    except InputError as error:
        raise InputError(f"No recipe was written, since strop would refuse it:\n{error}") from None
    write_text(output, text)
    counts = Counter(verdict.kind.lower() for *_, verdict in report)
    summary = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    print(f"\nWrote {output}: {summary}. Next:\n  strop check {output}")


def _plain(value: Any, folder: Path) -> Any:
    """Paths near the recipe are relative to it, so that the project can move."""
    if isinstance(value, dict):
        return {key: _plain(each, folder) for key, each in value.items()}
    if isinstance(value, list):
        return [_plain(each, folder) for each in value]
    if isinstance(value, Path):
        return os.path.join(".", value.relative_to(folder)) if value.is_relative_to(folder) else str(value)
    return value


def _section(key: str, value: Any) -> str:
    """On one line if it fits, and else on few."""

    def flow(each: Any, width: int) -> str:
        return yaml.safe_dump([each], default_flow_style=True, sort_keys=False, width=width, allow_unicode=True)[1:-2]

    if len(line := f"{key}: {flow(value, 10**6)}") <= _WIDTH or not isinstance(value, dict):
        return line + "\n"
    lines = [f"{key}: {{"]
    for pair in (f"{name}: {flow(each, 10**6)}, " for name, each in value.items()):
        if len(lines[-1] + pair) > _WIDTH and not lines[-1].endswith("{"):
            lines.append(" " * (len(key) + 3))
        lines[-1] += pair
    return "\n".join(map(str.rstrip, lines)).removesuffix(",") + "}\n"
