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
from strop.rewards.reward import BuiltInReward, Context, RewardSettings
from strop.sandbox.files import CHANGES_NOTE, Files, files_of, with_changes
from strop.sandbox.sandbox import Execution, Program

_MAX_OUTPUT_BYTES = 16 * 2**20
_SOLUTION = "solution"
_HIDDEN_TESTS = "hidden_tests.py"
_TEST_PATH = re.compile(r"(^|/)(tests?/|test_[^/]*\.py$|[^/]*_test\.py$|conftest\.py$)")


class TestsSettings(RewardSettings):
    """The rewards `code_tests` and `workspace_tests`: 1 if all of the row's hidden tests pass in the sandbox, else 0.

    `code_tests` tests the reply's last Python block, and `workspace_tests` the row's files with the episode's changes.
    The first failure is stored as a note.
    """

    tests_field: str = "tests"
    """The row's field with its tests. It holds Python, a list of asserts, test files by their paths, or `inputs` and
    `outputs`: those of a program or, with `fn_name`, of a function."""
    timeout_s: PositiveFloat = 10.0
    """The time limit in seconds, for all Python tests together or for one input."""
    max_memory_mb: int = Field(default=1024, ge=32)
    """The memory limit in MB, for all Python tests together or for one input."""

    is_service: ClassVar[bool] = True
    inapplicable_keys: ClassVar[set[str]] = {"in_process"}


@dataclass(frozen=True)
class _Tests:
    """A row's hidden tests, in one form for all the ways in which data sets write them."""

    sources: dict[str, str]
    """Python files, by their paths."""
    cases: list[tuple[str, str]]
    """A program's input, and the output that it should print."""
    entry_point: str | None
    """The function that HumanEval's `check` is called with."""


@dataclass(frozen=True)
class _Code:
    """The code under test."""

    files: Files
    modules: list[str]
    """The top-level names under which tests import it."""
    new_modules: list[str] = field(default_factory=list)
    """Those names after the policy's changes. One that it added must not stand in for a package that the tests use."""
    protected: list[str] = field(default_factory=list)
    """The files that belong to the tests."""


class CodeTests(BuiltInReward):
    """Runs the row's hidden tests on the reply's last Python block, or else on the whole reply."""

    def __init__(self, settings: TestsSettings, context: Context) -> None:
        self._sandboxes = context.services.sandboxes
        self._tests_field = settings.tests_field
        super().__init__(settings, context, self._grade)

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        source = textwrap.dedent(fenced(episode.reply, "python", "py", "python3") or episode.reply)
        code = _Code({f"{_SOLUTION}.py": source.encode(errors="replace")}, [_SOLUTION])
        return code, _tests_of(episode.task, self._tests_field)

    def check_row(self, row: dict[str, Any]) -> None:
        _, tests = self.arguments(Episode(row))
        for source in tests.sources.values():
            try:
                with warnings.catch_warnings(action="ignore"):
                    ast.parse(source)
            except (SyntaxError, ValueError) as error:
                raise InputError(f"the tests in the field {self._tests_field!r} are not Python: {error}") from None

    def right_answers(self, row: dict[str, Any]) -> list[Episode]:
        return [Episode(row, reply=f"```python\n{gold}\n```") for gold in self.context.golds(row)[:1]]

    async def _grade(self, code: _Code, tests: _Tests) -> dict[str, Any]:
        if tests.sources:
            execution = await self._run(_tester_program(), _tester_job(code, tests))
            if not (execution.ok and execution.stdout == "passed"):
                return self._failed(execution, execution.stdout or execution.last_error or "the tests were cut short")
        for number, (stdin, expected) in enumerate(tests.cases, 1):
            execution = await self._run(code.files[f"{_SOLUTION}.py"].decode(), stdin)
            if not (execution.ok and _lines(execution.stdout) == _lines(expected)):
                cause = execution.last_error or f"it printed {execution.stdout[:200]!r}"
                return self._failed(execution, f"case {number}: {cause}")
        return {"score": 1.0}

    async def _run(self, source: str, stdin: str) -> Execution:
        program = Program(
            source,
            stdin=stdin,
            timeout_s=self.settings.timeout_s,
            max_memory_mb=self.settings.max_memory_mb,
            max_output_bytes=_MAX_OUTPUT_BYTES,
        )
        return await self._sandboxes.run(program)

    def _failed(self, execution: Execution, cause: str) -> dict[str, Any]:
        limit = execution.limit
        if limit in ("time", "memory"):
            return {"score": self.settings.timeout_score, "timeout": f"the tests ran out of {limit}"}
        return {"score": 0.0, "failure": f"it passed the limit on {limit}" if limit else cause}


class WorkspaceTests(CodeTests):
    """Runs the row's hidden tests on its files with the episode's changes, less any changes to test files.

    They run in a fresh sandbox. The workspace in which the policy acted is gone by then.
    """

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        files_field = self._sandboxes.settings.files_field
        files = files_of(episode.task, files_field)
        if not files:
            raise InputError(
                f"the row has no files to test in the field {files_field!r} (`sandbox.files_field` names it)"
            )
        tests = _tests_of(episode.task, self._tests_field)
        if tests.cases:
            raise InputError("workspace_tests takes tests in Python, and not inputs and outputs")
        protected = {path: data for path, data in files.items() if _TEST_PATH.search(path)}
        changed = with_changes(files, episode.notes.get(CHANGES_NOTE, "{}"))
        changed = {path: data for path, data in changed.items() if not _TEST_PATH.search(path)} | protected
        return _Code(changed, _top_level_modules(files), _top_level_modules(changed), list(protected)), tests

    def right_answers(self, row: dict[str, Any]) -> list[Episode]:
        fixes = [gold for gold in self.context.golds(row)[:1] if isinstance(gold, dict)]
        return [Episode(row, notes={CHANGES_NOTE: json.dumps(fix)}) for fix in fixes]


def _top_level_modules(files: Files) -> list[str]:
    tops = {PurePosixPath(path.removeprefix("src/")).parts[0] for path in files if path.endswith(".py")}
    names = [top.removesuffix(".py") for top in tops]
    return sorted(name for name in names if "." not in name)


def _tester_program() -> str:
    """Return the files in `testing/` as one script, since a remote sandbox cannot import strop."""
    return _source_of("bridge") + _source_of("tester").replace("from .bridge import Candidate", "") + "main()"


def _tester_job(code: _Code, tests: _Tests) -> str:
    """Return what the tester reads on its standard input."""
    job = {
        "files": {path: base64.b64encode(data).decode() for path, data in code.files.items()},
        "modules": code.modules,
        "new_modules": code.new_modules,
        "protected": code.protected,
        "tests": tests.sources,
        "entry_point": tests.entry_point,
        "bridge": _source_of("bridge"),
    }
    return json.dumps(job)


@functools.cache
def _source_of(name: str) -> str:
    return (Path(__file__).with_name("testing") / f"{name}.py").read_text(encoding="utf-8")


def _lines(text: str) -> list[str]:
    return [line.rstrip() for line in text.strip().splitlines()]


def _tests_of(row: dict[str, Any], tests_field: str) -> _Tests:
    given = required(row, tests_field, "tests_field")
    entry_point = row.get("entry_point") or None
    if isinstance(given, str) and given.lstrip().startswith(("{", "[")):  # data sets often hold JSON as text
        try:
            given = json.loads(given)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the field {tests_field!r} is not valid JSON: {error}") from None
    match given:
        case str():
            return _Tests({_HIDDEN_TESTS: given}, [], entry_point)
        case [_, *_] if all(isinstance(line, str) for line in given):
            return _Tests({_HIDDEN_TESTS: "\n".join(given)}, [], entry_point)
        case {"inputs": [_, *_] as inputs, "outputs": [*outputs]} if len(inputs) == len(outputs):
            if name := given.get("fn_name"):
                return _Tests({_HIDDEN_TESTS: _function_tests(name, inputs, outputs)}, [], None)
            return _Tests({}, list(zip(map(_text, inputs), map(_text, outputs), strict=True)), None)
        case {} if given and all(path.endswith(".py") and isinstance(text, str) for path, text in given.items()):
            return _Tests(dict(given), [], entry_point)
    raise InputError(
        f"the field {tests_field!r} must hold Python, a list of asserts, test files by their paths, or as many "
        f"`inputs` as `outputs`, not {shorten(repr(given), 80)}"
    )


def _text(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _function_tests(name: str, inputs: list[Any], outputs: list[Any]) -> str:
    """Return a test that calls the function `name` on each input, by the conventions of APPS and TACO.

    Results are compared as JSON, which has no tuples. An expected result may be wrapped in a list, and the function may
    be a method of the class `Solution`.
    """
    return f"""import json, {_SOLUTION}
function = getattr({_SOLUTION}, {name!r}, None) or getattr({_SOLUTION}.Solution(), {name!r})
for arguments, wanted in json.loads({json.dumps(list(zip(inputs, outputs, strict=True)))!r}):
    result = json.loads(json.dumps(function(*arguments)))
    assert wanted in (result, [result]), arguments
"""
