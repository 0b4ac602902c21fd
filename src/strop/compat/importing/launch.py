"""What a launch script, or a list of overrides, tells verl's trainer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from strop.compat.configs import from_the_environment, read_yaml
from strop.compat.importing.shell import Command, Script
from strop.compat.importing.words import readable, why_unknown
from strop.errors import InputError, shorten

_TRAINER = re.compile(r"(^|[./])(\w*main(_\w+)?|\w*sft_trainer\w*)(\.py)?$")
_OVERRIDE = re.compile(r"(\+{0,2})([A-Za-z_][\w.@/-]*)=(.*)", re.S)
_STOCK_CONFIG = re.compile(r"(\w*_)?(ppo|sft|dapo)(_\w+)?_trainer\w*(\.yaml)?")


@dataclass
class Launch:
    values: dict[str, Any]
    """By dotted key."""
    trainer: str = ""
    folder: Path = field(default_factory=Path.cwd)
    tool_types: list[str] = field(default_factory=list)
    """Those of the VerlTool server that the script starts."""
    files: dict[str, str] = field(default_factory=dict)


def of_overrides(words: Sequence[str], where: str = "") -> Launch:
    return Launch(_values(words, Path.cwd(), where))


def of_script(path: Path, arguments: Sequence[str]) -> Launch:
    script = Script(path, arguments)
    launches = [(each, start) for each in script.commands if (start := _start(each))]
    launches = [each for each in launches if any(map(_OVERRIDE.match, each[0].words[each[1] :]))] or launches
    if not launches:
        cause = f" line {script.exit_line}: it exits before it starts" if script.exit_line else ": it does not start"
        raise InputError(f"{path.name}{cause} a trainer, such as `python -m verl.trainer.main_ppo`")
    (command, start), where = launches[0], f"{path.name} line {launches[0][0].line}: "
    if len(launches) > 1:
        raise InputError(f"{path.name} line {launches[1][0].line}: it starts a second trainer, and a recipe is one run")
    if command.doubt:
        raise InputError(f"{where}whether the trainer starts is not known ({command.doubt})")
    served = [" ".join(each.words) for each in script.commands if "verl_tool.servers.serve" in each.words]
    types = [
        name for each in served for names in re.findall(r"--tool_type[ =](\S+)", each) for name in names.split(",")
    ]
    values = _values(command.words[start:], folder := Path(script.folder), where)
    ranks = dict(re.findall(r"--(nnodes|nproc.per.node)[= ](\d+)\b", " ".join(command.words[:start])))
    values = {
        f"trainer.{'nnodes' if key == 'nnodes' else 'n_gpus_per_node'}": int(ranks[key]) for key in ranks
    } | values
    return Launch(values, command.words[start - 1], folder, types, script.files)


def _start(command: Command) -> int | None:
    """Of the trainer's own arguments."""
    words = command.words
    named = (n + 1 for n, word in enumerate(words) if n and _TRAINER.search(word) and "=" not in word)
    return next((n for n in named if words[n - 2] == "-m" or words[n - 1].endswith(".py")), None)


def _values(words: Sequence[str], folder: Path, where: str) -> dict[str, Any]:
    values, flags, left = dict[str, Any](), {}, iter(words)
    for word in left:
        if flag := re.fullmatch(r"--config-(path|dir|name)(?:=(.*))?", word, re.S):
            flags[flag[1]] = flag[2] or next(left, "")
        elif override := _OVERRIDE.fullmatch(word):
            values |= dict(_flat(override[2], _typed(override[3])))
        elif removed := re.fullmatch(r"~([\w.]+)", word):
            values[removed[1]] = None
        else:
            cause = why_unknown(word) or "it is not key=value"
            raise InputError(f"{where}the argument {shorten(readable(word), 60)!r} is not understood ({cause})")
    if name := flags.get("name"):
        if why := why_unknown("".join(flags.values())):
            raise InputError(f"{where}its configuration is not known ({why})")
        file = Path(folder, flags.get("path") or flags.get("dir", ""), name.removesuffix(".yaml") + ".yaml")
        if not _STOCK_CONFIG.fullmatch(name):
            own = {key: each for key, each in read_yaml(file).items() if key not in ("hydra", "defaults")}
            values = dict(_flat("", own)) | values
    return values


def _flat(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and value:
        for name, each in value.items():
            yield from _flat(f"{key}.{name}".lstrip("."), each)
    else:
        yield key, value


def _typed(text: str) -> Any:
    """As Hydra reads a value."""
    if why_unknown(text := from_the_environment(text)):
        return text
    if text[:1] in ("[", "{", "'", '"'):
        try:
            return yaml.safe_load(re.sub(r"(?<=[{,])(\s*\w+):(?=[^\s/])", r"\1: ", text) if text[0] == "{" else text)
        except yaml.YAMLError:
            raise InputError(f"the value {shorten(text, 80)} is not understood") from None
    if re.fullmatch(r"[-+]?\d[\d_]*", text):
        return int(text)
    if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
        return float(text)
    return {"true": True, "false": False, "null": None}.get(text.lower(), text)
