"""Reads a row's hidden tests, in the forms that data sets give them, and compares a program's output with theirs."""

import json
import re
from dataclasses import dataclass
from typing import Any

from strop.data.values import required
from strop.errors import InputError, shorten

SOLUTION = "solution"
"""The name of the module that holds a reply's code."""
_FILE = "hidden_tests.py"
_DECIMAL = re.compile(r"[-+]?(?:\d*\.\d+(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)")


@dataclass(frozen=True)
class HiddenTests:
    """A row's hidden tests, in one form for all the ways in which data sets write them."""

    sources: dict[str, str]
    """Python files, by their paths."""
    cases: list[tuple[str, str]]
    """A program's input, and the output that it should print."""
    entry_point: str | None
    """The function that HumanEval's `check` is called with."""
    expects_decimals: bool = False
    """Whether an expected output has a number that rounding could change."""


def tests_of(row: dict[str, Any], tests_field: str, tolerance: float | None) -> HiddenTests:
    """Return the row's tests, or raise an InputError that says which forms there are."""
    given = required(row, tests_field, "tests_field")
    # LeetCode's rows name a method, as `Solution().twoSum`. The tester looks for one anyway.
    entry_point = str(row.get("entry_point") or "").strip().removeprefix("Solution().") or None
    if isinstance(given, str) and given.lstrip().startswith(("{", "[")):  # data sets often hold JSON as text
        given = _from_json(given, tests_field)
    match given:
        case str():
            return HiddenTests({_FILE: given}, [], entry_point)
        case [_, *_] if all(isinstance(line, str) for line in given):
            return HiddenTests({_FILE: "\n".join(given)}, [], entry_point)
        case {"inputs": [_, *_] as inputs, "outputs": [*outputs]} if len(inputs) == len(outputs):
            has_decimals = any(re.search(r"\d\.\d", _text(output)) for output in outputs)
            if name := given.get("fn_name"):
                calls = [_call(*case, tests_field) for case in zip(inputs, outputs, strict=True)]
                return HiddenTests({_FILE: _function_tests(name.strip(), calls, tolerance)}, [], None, has_decimals)
            return HiddenTests({}, list(zip(map(_text, inputs), map(_text, outputs), strict=True)), None, has_decimals)
        case {} if given and all(path.endswith(".py") and isinstance(text, str) for path, text in given.items()):
            return HiddenTests(dict(given), [], entry_point)
    raise InputError(
        f"the field {tests_field!r} must hold Python, a list of asserts, test files by their paths, or as many "
        f"`inputs` as `outputs`, not {shorten(repr(given), 80)}"
    )


def same_output(printed: str, expected: str, tolerance: float | None) -> bool:
    """Compare apart from spaces at the ends of lines. With a tolerance, compare word by word within each line."""
    lines, expected_lines = ([line.rstrip() for line in text.strip().splitlines()] for text in (printed, expected))
    if lines == expected_lines:
        return True
    if not tolerance or [len(line.split()) for line in lines] != [len(line.split()) for line in expected_lines]:
        return False
    return all(
        _is_close(word, wanted, tolerance) for word, wanted in zip(printed.split(), expected.split(), strict=True)
    )


def _is_close(word: str, wanted: str, tolerance: float) -> bool:
    """Whole numbers must match exactly, since a large one that is off by 1 is within any relative tolerance."""
    if word == wanted or not _DECIMAL.fullmatch(wanted):
        return word == wanted
    try:
        return abs(float(word) - float(wanted)) <= tolerance * max(abs(float(wanted)), 1)
    except ValueError:
        return False


def _from_json(text: str, tests_field: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the field {tests_field!r} is not valid JSON: {error}") from None


def _text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _call(arguments: Any, result: Any, tests_field: str) -> tuple[Any, Any]:
    """Return a call's arguments and result. LiveCodeBench gives them as text, with a line of JSON for each."""
    if not isinstance(arguments, str):
        return arguments, result
    lines = filter(str.strip, arguments.split("\n"))
    values = [_from_json(line, tests_field) for line in lines]
    return values, _from_json(result, tests_field) if isinstance(result, str) else result


def _function_tests(name: str, calls: list[tuple[Any, Any]], tolerance: float | None) -> str:
    """Return a test that calls the function `name` on each input, by the conventions of APPS and TACO.

    Results are compared as JSON, which has no tuples. An expected result may be wrapped in a list, and the function may
    be a method of the class `Solution`.
    """
    return f"""import json, {SOLUTION}
def same(result, wanted):
    if isinstance(result, list) and isinstance(wanted, list):
        return len(result) == len(wanted) and all(map(same, result, wanted))
    if isinstance(result, dict) and isinstance(wanted, dict):
        return result.keys() == wanted.keys() and all(same(result[key], wanted[key]) for key in wanted)
    if isinstance(result, (int, float)) and isinstance(wanted, float) and result != wanted:
        return abs(result - wanted) <= {tolerance or 0} * max(abs(wanted), 1) < float("inf")
    return result == wanted
for arguments, wanted in json.loads({json.dumps(calls)!r}):
    owner = {SOLUTION}.Solution() if hasattr(getattr({SOLUTION}, "Solution", None), {name!r}) else {SOLUTION}
    result = json.loads(json.dumps(getattr(owner, {name!r})(*arguments)))
    assert same(result, wanted) or same([result], wanted), arguments
"""
