"""Finds the user's functions and classes, and gives them a form that travels to a worker."""

import ast
import functools
import hashlib
import importlib
import importlib.util
import inspect
import json
import linecache
import sys
import textwrap
import traceback
import types
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.errors import InputError, did_you_mean

NOT_STORED = "<Python object>"
"""What a stored recipe has as the place of code that cannot be imported."""
_PACKAGE = str(Path(__file__).parent.parent)


@dataclass(frozen=True)
class SourceFile:
    """A file's text as it was at start-up, so that editing the file cannot change a run midway."""

    path: str
    text: str

    def module(self) -> types.ModuleType:
        # A name of its own keeps a file called `tools.py` or `math.py` from shadowing anything.
        name = "_strop_user_" + hashlib.sha256(repr(self).encode()).hexdigest()[:16]
        if name not in sys.modules:
            module = sys.modules[name] = types.ModuleType(name)
            module.__file__ = self.path
            linecache.cache[self.path] = (len(self.text), None, self.text.splitlines(keepends=True), self.path)
            if (folder := str(Path(self.path).parent)) not in sys.path:
                sys.path.append(folder)
            try:
                exec(compile(self.text, self.path, "exec"), vars(module))
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]


@dataclass(frozen=True)
class UserCode:
    name: str
    home: SourceFile | Callable[..., Any]

    def load(self) -> Any:
        return getattr(self.home.module(), self.name) if isinstance(self.home, SourceFile) else self.home

    def fingerprint(self) -> str:
        """Changes with the code, though not with its comments, layout or place."""
        text = (
            _used_by(self.name, ast.parse(self.home.text)) if isinstance(self.home, SourceFile) else _code_of(self.home)
        )
        return f"{self.name} (code {hashlib.sha256(text.encode()).hexdigest()[:12]})"


def _code_of(target: Any) -> str:
    """As much of a Python object's code and arguments as is the same in every process."""
    if isinstance(target, functools.partial):
        arguments = json.dumps([target.args, target.keywords], default=lambda each: type(each).__name__, skipkeys=True)
        return _code_of(target.func) + arguments
    target = target if inspect.isroutine(target) or inspect.isclass(target) else type(target)
    try:
        if target.__module__ != "__main__" and target.__qualname__.isidentifier():
            return _used_by(target.__name__, ast.parse(inspect.getsource(sys.modules[target.__module__])))
        return ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(target))))
    except (OSError, TypeError, SyntaxError, KeyError):
        return ""


def _used_by(name: str, module: ast.Module) -> str:
    """The file's code without the functions and classes that `name` does not reach."""
    definitions = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
    wanted, size = {name}, 0
    while True:
        kept = [node for node in module.body if not isinstance(node, definitions) or node.name in wanted]
        wanted |= {inner.id for node in kept for inner in ast.walk(node) if isinstance(inner, ast.Name)}
        if len(wanted) == size:
            return "\n".join(map(ast.unparse, kept))
        size = len(wanted)


def find(use: str | Callable[..., Any], kind: str, built_in: Collection[str] = ()) -> UserCode:
    """Resolves a recipe's reference to code. For errors, `kind` is its key and `built_in` the other choices."""
    if callable(use):
        named = getattr(use, "func", use)  # a partial is named after its function
        return UserCode(getattr(named, "__name__", type(use).__name__), use)
    place, _, name = use.rpartition(":")
    if place == NOT_STORED:
        raise InputError(
            f"{kind}: {name} was a Python object, which a run folder cannot hold. Name it as file.py:name."
        )
    if not place:
        hint = f" {did_you_mean(use, built_in)}" if built_in and not use.endswith(".py") else ""
        raise InputError(f"{kind}: {use!r} is not built in.{hint} Your own is written file.py:name.")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f"{kind}: there is no file {place}")
    try:
        is_file = place.endswith(".py")
        source = SourceFile(place, importlib.util.decode_source(Path(place).read_bytes())) if is_file else None
        module = source.module() if source else importlib.import_module(place)
    except (Exception, SystemExit) as error:
        raise InputError(f"{kind}: {place} does not import:\n{user_traceback(error)}") from None
    if not callable(getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise InputError(f"{kind}: {place} has no function or class {name!r}. {did_you_mean(name, own)}")
    return UserCode(name, source or getattr(module, name))


def strings_in(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Those of a recipe, each after its key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, dict | list):
        for name, each in value.items() if isinstance(value, dict) else ((key, each) for each in value):
            yield from strings_in(each, name)


def files_named(recipe: dict[str, Any]) -> set[Path]:
    return {Path(value.rpartition(":")[0]) for _, value in strings_in(recipe) if ".py:" in value}


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def user_traceback(error: BaseException) -> str:
    """The traceback from the first frame that is not ours."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith((_PACKAGE, "<frozen ")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error), error, frames)).rstrip()
