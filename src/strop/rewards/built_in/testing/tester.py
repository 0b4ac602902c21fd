"""The tester: the program that runs the hidden tests. Nothing that the policy wrote runs in its process.

It reads a job as JSON on its standard input, and prints either `passed` or the first failure.
"""

import ast
import base64
import builtins
import contextlib
import ctypes
import importlib.machinery
import importlib.util
import io
import json
import os
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any, NoReturn

from .bridge import Candidate

_PR_SET_DUMPABLE = 4
_TESTS_FILE = "tests.py"
"""The file name under which tests are compiled, by which their frames are found in a traceback."""
_IMPLICIT_IMPORTS = {"np": "numpy", "pytest": "pytest", "isclose": "math.isclose", "Counter": "collections.Counter"}
"""What tests often check with and do not import, besides the standard library's modules."""


class Importer:
    """An import hook that gives the tests proxies for the code's modules, and their own helper modules from memory.

    It takes the place of Python's path finder, so that nothing is imported from the folder that the code can write.
    """

    def __init__(self, candidate: Candidate, job: dict[str, Any], protected: dict[str, bytes]) -> None:
        self._candidate = candidate
        self._path = list(sys.path)
        self._helpers = {
            path.removesuffix(".py").replace("/", "."): data for path, data in protected.items() if path.endswith(".py")
        }
        new_modules = {name for name in job["new_modules"] if not importlib.util.find_spec(name)}
        self.modules = {*job["modules"], *new_modules} - sys.stdlib_module_names
        """The top-level names that are imported in the candidate."""
        sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = self

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if self._helper(name) is not None or name.partition(".")[0] in self.modules:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return importlib.machinery.PathFinder.find_spec(name, self._path if path is None else path)

    find_distributions = staticmethod(importlib.machinery.PathFinder.find_distributions)

    def _helper(self, name: str) -> bytes | None:
        """Return the source of the tests' own module of this name, if they have one."""
        for key in (name, f"{name}.__init__", f"tests.{name}"):
            if key in self._helpers:
                return self._helpers[key]
        return None

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        source = self._helper(module.__name__)
        if source is not None:
            module.__file__ = os.path.abspath(module.__name__.replace(".", "/") + ".py")
            exec(source, vars(module))
            return
        remote = self._candidate.ask("import", module.__name__)
        names = {name for name in self._candidate.ask("dir", remote) if not name.startswith("__")}

        class Forwarding(types.ModuleType):
            def __getattr__(self, name: str) -> Any:
                return getattr(remote, name)

            def __setattr__(self, name: str, value: Any) -> None:
                if name.startswith("__") or isinstance(value, types.ModuleType):  # the import system sets these
                    super().__setattr__(name, value)
                else:
                    setattr(remote, name, value)

        # `import *` must not replace what a test checks with.
        reserved = {*vars(builtins), *sys.stdlib_module_names, *_IMPLICIT_IMPORTS}
        vars(module).update(__all__=[name for name in names - reserved if name[0] != "_"], __names__=names)
        module.__class__ = Forwarding


def _read_from_memory(protected: dict[str, bytes]) -> None:
    """Make `open` read the tests' own files from memory, since the candidate could rewrite them on disk."""
    files = {os.path.abspath(path): data for path, data in protected.items()}
    open_on_disk = open

    def opened(file: Any, mode: str = "r", buffering: int = -1, *options: Any, **named: Any) -> Any:
        only_reads_a_path = not isinstance(file, int) and set(mode) <= set("rbt")
        data = files.get(os.path.abspath(file)) if only_reads_a_path else None
        if data is None:
            return open_on_disk(file, mode, buffering, *options, **named)
        return io.BytesIO(data) if "b" in mode else io.TextIOWrapper(io.BytesIO(data), *options, **named)

    builtins.open = io.open = opened


def _implicit_names(tree: ast.Module, solution: Any, entry_point: str | None) -> dict[str, Any]:
    """Return what a test uses without importing it: the usual modules and helpers, and else the solution's names."""
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - vars(builtins).keys()
    called = {node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}
    standard_modules = sys.stdlib_module_names - called  # a name that is called, such as `select`, is no module
    names = {}
    for name in used:
        if name in _IMPLICIT_IMPORTS or name in standard_modules:
            module_name, _, attribute = _IMPLICIT_IMPORTS.get(name, name).partition(".")
            if name not in ("this", "antigravity") and importlib.util.find_spec(module_name):  # those two act on import
                module = importlib.import_module(module_name)
                names[name] = getattr(module, attribute) if attribute else module
        elif solution and name in solution.__names__:
            names[name] = getattr(solution, name)
    if solution and entry_point:
        is_method = "Solution" in solution.__names__ and hasattr(solution.Solution, entry_point)  # as on LeetCode
        names[entry_point] = getattr(solution.Solution() if is_method else solution, entry_point)
    return names


def _run_tests(source: str, path: str, solution: Any, entry_point: str | None) -> None:
    """Run one file's plain asserts, HumanEval's `check`, and what pytest would collect, without its fixtures."""
    tree = ast.parse(source)
    implicit = _implicit_names(tree, solution, entry_point)
    names: dict[str, Any] = implicit | {"__name__": "hidden_tests", "__file__": os.path.abspath(path)}
    exec(compile(tree, _TESTS_FILE, "exec"), names)
    if entry_point in implicit:
        names[entry_point] = implicit[entry_point]  # the tests may have brought its stub along
        if "check" in names and names["check"] is not implicit.get("check"):  # the solution's own does not count
            names["check"](implicit[entry_point])
    for name, value in list(names.items()):
        if isinstance(value, types.FunctionType) and name.startswith("test") and value.__globals__ is names:
            _run_function(value)
        elif isinstance(value, type) and value.__module__ == "hidden_tests":
            _run_class(name, value)
    for node in tree.body:
        if isinstance(node, ast.If) and ast.unparse(node.test) == "__name__ == '__main__'":
            # What `unittest.main()` or `pytest.main()` would run has run already.
            body = [statement for statement in node.body if "test.main(" not in ast.unparse(statement)]
            exec(compile(ast.Module(body, []), _TESTS_FILE, "exec"), names)


def _run_class(name: str, test_class: Any) -> None:
    unittest = sys.modules.get("unittest")
    if unittest and issubclass(test_class, unittest.TestCase):
        result = unittest.defaultTestLoader.loadTestsFromTestCase(test_class).run(unittest.TestResult())
        assert result.wasSuccessful(), "".join(text for _, text in result.errors + result.failures)[-500:]
    elif name.startswith("Test"):
        for method in dir(test_class):
            if method.startswith("test"):
                instance = test_class()
                if hasattr(instance, "setup_method"):
                    instance.setup_method()
                _run_function(getattr(instance, method))


def _run_function(test: Any) -> None:
    """Call a test, unless pytest would skip it. An async test or a generator fails, since its body would never run."""
    for mark in getattr(test, "pytestmark", ()):
        if mark.name in ("skip", "xfail") or (mark.name == "skipif" and any(mark.args)):
            return
    result = test()
    assert not isinstance(result, types.CoroutineType | types.GeneratorType), f"{test.__name__} is not plain"


def _run_job(job: dict[str, Any], verdict: Callable[[str], NoReturn]) -> None:
    """Write the code's files, start the candidate and run all tests. The first failure is raised."""
    files = {path: base64.b64decode(data) for path, data in job["files"].items()}
    for path, data in files.items():
        os.makedirs(os.path.dirname(path) or ".", exist_ok=True)
        with open(path, "wb") as file:
            file.write(data)
    protected = {path: files[path] for path in job["protected"]}
    protected |= {path: source.encode() for path, source in job["tests"].items()}
    candidate = Candidate(job["bridge"], verdict)
    importer = Importer(candidate, job, protected)
    _read_from_memory(protected)
    solution = importlib.import_module("solution") if importer.modules == {"solution"} else None
    for path, source in job["tests"].items():
        _run_tests(source, path, solution, job["entry_point"])
    assert candidate.was_used, "the tests never used the code"


def main() -> None:
    """Run the job on standard input, print the verdict and exit."""
    # The candidate runs as the same user. This keeps it from reaching our memory and descriptors through /proc.
    ctypes.CDLL(None).prctl(_PR_SET_DUMPABLE, 0, 0, 0, 0)
    job = json.load(sys.stdin)
    output = os.dup(1)  # only the verdict goes there, and nothing that a test prints
    for stream in (0, 1):
        os.dup2(os.open(os.devnull, os.O_RDWR), stream)
    sys.path[:] = filter(None, sys.path[1:])  # without the working directory, which holds the policy's files

    def verdict(text: str) -> NoReturn:
        os.write(output, text[:1000].encode(errors="replace"))
        os._exit(0)

    try:
        _run_job(job, verdict)
    except BaseException as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == _TESTS_FILE]
        where = f" (line {frames[-1].lineno} of the tests)" if frames else ""
        with contextlib.suppress(Exception):  # turning the error into text can fail too
            verdict(f"{type(error).__name__}: {error}{where}")
        verdict(type(error).__name__)
    verdict("passed")
