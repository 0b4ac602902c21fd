"""Loads users' files. While one loads, verl's import names lead to our stand-ins, unless the real package is there."""

import contextlib
import functools
import importlib
import importlib.util
import re
import sys
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from strop.compat import scores, stand_ins
from strop.compat.configs import read_yaml
from strop.errors import InputError
from strop.workers.code import user_traceback

_SCHEMAS = [name for name in vars(stand_ins) if name.startswith("OpenAI")] + ["ToolResponse"]
_MODULES: dict[str, dict[str, Any]] = {
    "verl.tools.schemas": {name: getattr(stand_ins, name) for name in _SCHEMAS},
    "verl.tools.base_tool": {name: getattr(stand_ins, name) for name in ("BaseTool", *_SCHEMAS)},
    "verl.tools.function_tool": {
        name: getattr(stand_ins, name) for name in ("function_tool", "FUNCTION_TOOL_REGISTRY")
    },
    "verl.interactions.base": {"BaseInteraction": stand_ins.BaseInteraction},
    "verl.utils.rollout_trace": {"rollout_trace_op": stand_ins.unchanged},
    "verl.utils.reward_score": dict.fromkeys(
        ("default_compute_score", "_default_compute_score"), scores.by_data_source
    ),
    "verl.utils.reward_score.gsm8k": {"compute_score": scores.gsm8k, "extract_solution": scores.gsm8k_answer},
    "verl.utils.reward_score.math_reward": {"compute_score": scores.math_reward, **scores.BOXES},
    "verl.utils.reward_score.math_dapo": {"compute_score": scores.math_dapo, **scores.BOXES},
    "verl.utils.reward_score.geo3k": {"compute_score": scores.geo3k},
    "verl.utils.reward_score.search_r1_like_qa_em": {"compute_score": scores.search_r1},
    "verl_tool.servers.tools.base": {"BaseTool": stand_ins.ActionTool, "register_tool": stand_ins.unchanged},
}


@contextlib.contextmanager
def loading(what: str) -> Iterator[None]:
    absent = {top for top in ("verl", "verl_tool") if not _is_there(top)}
    for name in absent:
        sys.modules.pop(name, None)
    for name, members in _MODULES.items():
        if name.partition(".")[0] in absent:
            vars(_made(name)).update(members)
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        is_theirs = absent and isinstance(error, ImportError) and str(error.name).partition(".")[0] in absent
        hint = f"\nWithout verl installed, only these are there: {', '.join(_MODULES)}." if is_theirs else ""
        raise InputError(f"{what} does not load:\n{user_traceback(error)}{hint}") from None
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in absent]:
            del sys.modules[name]


def _is_there(package: str) -> bool:
    """Installed, or stood in for already. A mere folder of that name, with a user's own tools in it, is neither."""
    if module := sys.modules.get(package):
        return not module.__spec__ or bool(module.__spec__.origin)
    return bool((spec := importlib.util.find_spec(package)) and spec.origin)


def _is_a_stand_in(package: str) -> bool:
    return (top := sys.modules.get(package.partition(".")[0])) is not None and not top.__spec__


def _made(name: str) -> types.ModuleType:
    if name not in sys.modules:
        module = sys.modules[name] = types.ModuleType(name)
        module.__path__ = []
        parent, _, own = name.rpartition(".")
        if parent:
            setattr(_made(parent), own, module)
    return sys.modules[name]


@functools.cache
def module_of(path: str, text: str, package: str = "") -> types.ModuleType:
    """Once in each process. `package` is where its relative imports start."""
    name = f"_strop_compat_{abs(hash((path, text)))}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__, module.__package__ = path, package
    if (folder := str(Path(path).parent)) not in sys.path and not package:
        sys.path.append(folder)
    with loading(path):
        if package:  # so that it finds the files beside it
            home = _made(package) if _is_a_stand_in(package) else importlib.import_module(package)
            home.__path__ = [*home.__path__, folder]
        exec(compile(text, path, "exec"), vars(module))
    return module


def source_of(path: str | Path) -> str:
    try:
        return importlib.util.decode_source(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None


def class_named(dotted: str, config: Path) -> Any:
    """As verl finds it from its working directory, which here may also be any folder above the YAML file."""
    module, _, name = dotted.rpartition(".")
    roots = [Path.cwd(), *config.parents]
    root = next((each for each in roots if each.joinpath(*module.split(".")).with_suffix(".py").is_file()), None)
    if root and module.startswith("verl."):  # a file that was put into verl's own tree
        file = root.joinpath(*module.split(".")).with_suffix(".py")
        home = module_of(str(file), source_of(file), module.rpartition(".")[0])
    else:
        if root and str(root) not in sys.path:
            sys.path.append(str(root))
        with loading(f"{config.name}: {dotted}"):
            home = importlib.import_module(module)
    if not isinstance(found := getattr(home, name, None), type):
        raise InputError(f"{config.name}: {module} has no class {name!r}")
    return found


def entries(config: Path, key: str) -> list[dict[str, Any]]:
    """The list in a YAML file of tools or interactions."""
    found = read_yaml(config).get(key)
    if not isinstance(found, list) or not all(isinstance(each, dict) and "class_name" in each for each in found):
        raise InputError(f"{config} needs a list `{key}`, whose entries each have a `class_name`")
    if left := re.search(r"\$\{[\w.:]+[,}]", str([each.get("config") for each in found])):
        raise InputError(f"{config}: of OmegaConf's references only oc.env is understood, and not {left[0]}")
    return found
