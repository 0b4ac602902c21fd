"""Recipes as YAML: reading with overrides, errors that name the line, and writing."""

import os
import re
import typing
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from strop.errors import InputError, did_you_mean, shorten
from strop.settings import ByUse, Settings, Typed, listed
from strop.workers.code import NOT_STORED

S = TypeVar("S", bound=Settings)

BUILT_IN = Path(__file__).parent.parent / "recipes"
_MAX_BYTES = 1_000_000


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        for place, (key, _) in enumerate(node.value):
            if key.value in keys[:place]:  # YAML would silently keep the last
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} appears twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


# YAML 1.1 reads 1e-6 as text, and a date as something that is no JSON value.
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def load(cls: type[S], source: str | os.PathLike[str], overrides: Sequence[str], **defaults: Any) -> S:
    path, values, node = read(source)
    values = defaults | values
    values.setdefault("output", Typed(f"runs/{path.resolve().parent.name if path.stem == 'recipe' else path.stem}"))
    return overridden(cls, values, overrides, path, node)


def read(source: str | os.PathLike[str]) -> tuple[Path, dict[str, Any], yaml.Node | None]:
    path = _locate(source)
    if path.stat().st_size > _MAX_BYTES:
        raise InputError(f"{path} is too large to be a recipe")
    values, node = _parse(path.read_bytes(), path.name)
    if not isinstance(values, dict):
        raise InputError(f"{path.name}: a recipe is a mapping with at least the keys model, data and reward")
    return path, values, node


def overridden(
    cls: type[S],
    values: dict[str, Any],
    overrides: Sequence[str],
    path: Path | None = None,
    node: yaml.Node | None = None,
) -> S:
    """`path` and `node` are the file that the values came from, if any."""
    for override in overrides:
        key, is_assignment, text = override.partition("=")
        if not (key and is_assignment):
            raise InputError(f"{override!r} is not an override. Write key=value, such as train.steps=5.")
        values = _assign(values, key.split("."), text, cls, key)

    def place(keys: Sequence[Any]) -> str:
        dotted = "".join(f"{key}." for key in keys if key != 0)
        paths = [each.partition("=")[0] + "." for each in overrides]
        typed = keys and any(each.startswith(dotted) or dotted.startswith(each) for each in paths)
        return "" if typed or not keys or not path else f"{path.name} line {_line(node, keys)}: "

    return validate(cls, values, path and path.resolve().parent, place)


def validate(cls: type[S], values: Any, folder: Path | None = None, place: Any = lambda keys: "") -> S:
    try:
        return cls.model_validate(values, context=folder)
    except pydantic.ValidationError as error:
        problems: dict[str, str] = {}
        for each in error.errors():
            keys = [key for key in each["loc"] if key not in ("str", "bool", "callable") and "[" not in str(key)]
            unknown = re.match(r"Value error, unknown key '(.*?)'", each["msg"])
            given = "" if each["type"] in ("missing", "value_error") else f", not {shorten(repr(each['input']), 60)}"
            what = "this key is required" if each["type"] == "missing" else each["msg"].removeprefix("Value error, ")
            what = "expected a mapping of keys" if each["type"] == "model_type" else what
            where = place([*keys, unknown[1]] if unknown else keys) + (".".join(map(str, keys)) + ": " if keys else "")
            problems.setdefault(where, what + given)
        raise InputError("\n".join(where + what for where, what in problems.items())) from None


def as_plain(recipe: Settings) -> dict[str, Any]:
    """Every setting, defaults included, as JSON values."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return {str(key): plain(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        if value is None or isinstance(value, bool | int | float):
            return value
        return _reference(value) if callable(value) else str(value)

    values: dict[str, Any] = plain(recipe.model_dump())
    return values


def _reference(code: Any) -> str:
    module, name = getattr(code, "__module__", "__main__"), getattr(code, "__qualname__", f"<{type(code).__name__}>")
    return f"{module}:{name}" if module != "__main__" and name.isidentifier() else f"{NOT_STORED}:{name}"


def built_in_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(BUILT_IN.glob("*.yaml"), key=lambda path: path.stem)}


def _locate(source: str | os.PathLike[str]) -> Path:
    built_in = built_in_recipes()
    path = Path(source).expanduser()
    for candidate in (path, path / "recipe.yaml", built_in.get(str(source), path)):
        if candidate.is_file():
            return candidate
    raise InputError(
        f"There is no recipe file {source}, nor a built-in recipe of that name. {did_you_mean(str(source), built_in)}"
    )


def _parse(text: str | bytes, name: str) -> tuple[Any, yaml.Node | None]:
    try:
        return yaml.load(text, _Loader), yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}" if error.problem_mark and isinstance(text, bytes) else ""
        raise InputError(f"{name}{line}: not valid YAML ({error.problem})") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise InputError(f"{name}: not valid YAML in UTF-8 ({shorten(str(error).splitlines()[0])})") from None


def _line(node: yaml.Node | None, keys: Sequence[Any]) -> int:
    line = 0
    for key in keys:
        if isinstance(node, yaml.MappingNode) and (found := [pair for pair in node.value if pair[0].value == key]):
            line, node = found[0][0].start_mark.line, found[0][1]
        elif isinstance(node, yaml.SequenceNode) and isinstance(key, int) and key < len(node.value):
            node = node.value[key]
            line = node.start_mark.line
    return line + 1


def _assign(value: Any, keys: Sequence[str], text: str, kind: Any, name: str) -> Any:
    """`value` with an override applied. `kind`, its declared type, says what a short form stands for."""
    kinds = typing.get_args(kind) or (kind,)
    section = next((each for each in kinds if isinstance(each, type) and issubclass(each, Settings)), None)
    section = next((each.section(value) for each in kinds if isinstance(each, ByUse)), section)
    is_list = typing.get_origin(kind) is list
    short_form = section.short_form if section and not is_list else None
    if not keys:
        is_text = str in kinds and typing.get_origin(kind) not in (list, dict) and text not in ("null", "")
        new = _typed(text if is_text and text[0] not in "'\"" else _parse(text, name)[0])
        if section and not is_list and isinstance(value, dict) and isinstance(new, dict):
            return value | new
        return value | {short_form: new} if short_form and isinstance(value, dict) and isinstance(new, str) else new
    if is_list:
        items, numbered = list(listed(value)), keys[0].isdecimal()
        if (index := int(keys[0]) if numbered else 0) >= len(items) or (len(items) > 1 and not numbered):
            raise InputError(
                f"{name}: that list has {len(items)} entries. Name one by its number from 0, as in tools.0.timeout_s=5."
            )
        items[index] = _assign(items[index], keys[numbered:], text, kinds[0], name)
        return items
    if not isinstance(value, dict):
        value = {short_form: value} if short_form and value is not None else {}
    field = section.model_fields.get(keys[0]) if section else None
    return value | {keys[0]: _assign(value.get(keys[0]), keys[1:], text, field and field.annotation, name)}


def _typed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _typed(each) for key, each in value.items()}
    return list(map(_typed, value)) if isinstance(value, list) else Typed(value) if isinstance(value, str) else value
