"""The built-in `code_tests` and `workspace_tests`: the policy's code against a row's hidden tests, in a sandbox."""

import ast
import base64
import functools
import json
import re
import textwrap
import warnings
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar

from pydantic import Field, PositiveFloat

from strop.data.values import required
from strop.episodes.episode import Episode
from strop.errors import InputError, shorten
from strop.rewards.built_in.answers import fenced
from strop.rewards.reward import BuiltIn, Context, RewardSettings
from strop.sandbox.files import CHANGES_NOTE, Files, files_of, with_changes
from strop.sandbox.sandbox import Execution, Program

_MAX_OUTPUT_BYTES = 16 * 2**20
_SOLUTION, _HIDDEN = "solution", "hidden_tests.py"
_OF_TESTS = re.compile(r"(^|/)(tests?/|test_[^/]*\.py$|[^/]*_test\.py$|conftest\.py$)")


class TestsSettings(RewardSettings):
    tests_field: str = "tests"
    timeout_s: PositiveFloat = 10.0
    max_memory_mb: int = Field(default=1024, ge=32)

    is_service: ClassVar[bool] = True
    idle_keys: ClassVar[set[str]] = {"in_process"}


@dataclass(frozen=True)
class _Tests:
    sources: dict[str, str]
    """Python files, by their paths."""
    cases: list[tuple[str, str]]
    """A program's input, and the output that it should print."""
    entry_point: str | None


@dataclass(frozen=True)
class _Code:
    files: Files
    modules: list[str]
    """The top-level names under which tests import it."""
    new_modules: list[str] = field(default_factory=list)
    """Those that the policy added. They must not stand in for a package that the tests use."""
    protected: list[str] = field(default_factory=list)
    """The files that belong to the tests."""


class CodeTests(BuiltIn):
    """Tests the reply's last code block."""

    def __init__(self, settings: TestsSettings, context: Context) -> None:
        self._sandboxes, self._field = context.services.sandboxes, settings.tests_field
        super().__init__(settings, context, self._grade)

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        code = textwrap.dedent(fenced(episode.reply, "python", "py", "python3") or episode.reply)
        return _Code({f"{_SOLUTION}.py": code.encode(errors="replace")}, [_SOLUTION]), _tests_of(
            episode.task, self._field
        )

    def check_row(self, row: dict[str, Any]) -> None:
        for source in self.arguments(Episode(row))[1].sources.values():
            try:
                with warnings.catch_warnings(action="ignore"):
                    ast.parse(source)
            except (SyntaxError, ValueError) as error:
                raise InputError(f"the tests in the field {self._field!r} are not Python: {error}") from None

    def right_answers(self, row: dict[str, Any]) -> list[Episode]:
        return [Episode(row, reply=f"```python\n{gold}\n```") for gold in self.context.golds(row)[:1]]

    async def _grade(self, code: _Code, tests: _Tests) -> dict[str, Any]:
        if tests.sources:
            files = {path: base64.b64encode(data).decode() for path, data in code.files.items()}
            job = {
                "tests": tests.sources,
                "entry_point": tests.entry_point,
                "bridge": _source("bridge"),
                "files": files,
            }
            program = _source("bridge") + _source("tester").replace("from .bridge import Candidate", "") + "main()"
            done = await self._run(program, json.dumps(vars(code) | job))
            if not (done.ok and done.stdout == "passed"):
                return self._failed(done, done.stdout or done.last_error or "the tests were cut short")
        for number, (given, wanted) in enumerate(tests.cases, 1):
            done = await self._run(code.files[f"{_SOLUTION}.py"].decode(), given)
            if not (done.ok and _lines(done.stdout) == _lines(wanted)):
                return self._failed(done, f"case {number}: {done.last_error or f'it printed {done.stdout[:200]!r}'}")
        return {"score": 1.0}

    async def _run(self, code: str, stdin: str) -> Execution:
        limits = self.settings.timeout_s, self.settings.max_memory_mb, _MAX_OUTPUT_BYTES
        return await self._sandboxes.run(Program(code, "python", stdin, False, False, *limits))

    def _failed(self, done: Execution, cause: str) -> dict[str, Any]:
        if done.limit in ("time", "memory"):
            return {"score": self.settings.timeout_score, "timeout": f"the tests ran out of {done.limit}"}
        return {"score": 0.0, "failure": f"it passed the limit on {done.limit}" if done.limit else cause}


class WorkspaceTests(CodeTests):
    """Tests the row's files with the episode's changes. The workspace itself, which the policy ran in, is gone."""

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        name = self._sandboxes.settings.files_field
        if not (files := files_of(episode.task, name)):
            raise InputError(f"the row has no files to test in the field {name!r} (`sandbox.files_field` names it)")
        if (tests := _tests_of(episode.task, self._field)).cases:
            raise InputError("workspace_tests takes tests in Python, and not inputs and outputs")
        protected = {path: data for path, data in files.items() if _OF_TESTS.search(path)}
        changed = with_changes(files, episode.notes.get(CHANGES_NOTE, "{}"))
        changed = {path: data for path, data in changed.items() if not _OF_TESTS.search(path)} | protected
        return _Code(changed, _modules(files), _modules(changed), list(protected)), tests

    def right_answers(self, row: dict[str, Any]) -> list[Episode]:
        fixes = [gold for gold in self.context.golds(row)[:1] if isinstance(gold, dict)]
        return [Episode(row, notes={CHANGES_NOTE: json.dumps(fix)}) for fix in fixes]


def _modules(files: Files) -> list[str]:
    tops = {PurePosixPath(path.removeprefix("src/")).parts[0] for path in files if path.endswith(".py")}
    return sorted(name.removesuffix(".py") for name in tops if "." not in name.removesuffix(".py"))


@functools.cache
def _source(name: str) -> str:
    return (Path(__file__).with_name("testing") / f"{name}.py").read_text(encoding="utf-8")


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]


def _tests_of(row: dict[str, Any], field: str) -> _Tests:
    given, entry_point = required(row, field, "tests_field"), row.get("entry_point") or None
    if isinstance(given, str) and given.lstrip().startswith(("{", "[")):  # data sets often hold JSON as text
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the field {field!r} is not valid JSON: {error}") from None
    match given:
        case str():
            return _Tests({_HIDDEN: given}, [], entry_point)
        case [_, *_] if all(isinstance(each, str) for each in given):
            return _Tests({_HIDDEN: "\n".join(given)}, [], entry_point)
        case {"inputs": [_, *_] as inputs, "outputs": [*outputs]} if len(inputs) == len(outputs):
            if name := given.get("fn_name"):
                return _Tests({_HIDDEN: _calls(name, inputs, outputs)}, [], None)
            return _Tests({}, list(zip(map(_text, inputs), map(_text, outputs), strict=True)), None)
        case {} if given and all(path.endswith(".py") and isinstance(text, str) for path, text in given.items()):
            return _Tests(dict(given), [], entry_point)
    raise InputError(
        f"the field {field!r} must hold Python, a list of asserts, test files by their paths, or as many `inputs` as "
        f"`outputs`, not {shorten(repr(given), 80)}"
    )


def _text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _calls(name: str, inputs: list[Any], outputs: list[Any]) -> str:
    """As in APPS and TACO, where JSON has no tuples, a result may be in a list, and a function in a class."""
    return f"""import json, {_SOLUTION}
function = getattr({_SOLUTION}, {name!r}, None) or getattr({_SOLUTION}.Solution(), {name!r})
for arguments, wanted in json.loads({json.dumps(list(zip(inputs, outputs, strict=True)))!r}):
    result = json.loads(json.dumps(function(*arguments)))
    assert wanted in (result, [result]), arguments
"""
