"""Takes the user's Python files, and the secrets that a recipe names, to machines that do not have them."""

import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import ray.cloudpickle

from strop.workers.code import code_files_in, strings_in

_FROM_THE_HUB = ("HF_TOKEN", "HF_ENDPOINT", "HF_HUB_OFFLINE")


def secrets(recipe: dict[str, Any]) -> dict[str, str]:
    """Return the environment variables that the recipe's tools, rewards and downloads need in a worker."""
    names = [value for key, value in strings_in(recipe) if key in ("api_key_env", "pass_env")]
    names += [f"{value.upper()}_API_KEY" for key, value in strings_in(recipe) if key == "provider"]
    return {name: os.environ[name] for name in (*names, *_FROM_THE_HUB) if name in os.environ}


def _modules_in(folder: Path, named: set[Path]) -> Iterator[tuple[ModuleType, Path]]:
    """Yield the loaded modules that were found through this folder, and not, say, in an environment inside it."""
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        file = Path(getattr(module, "__dict__", {}).get("__file__") or "/")
        is_found_here = file.is_relative_to(folder / top) or file == folder / f"{top}.py"
        if (is_found_here and top != "strop") or (file in named and file.parent == folder):
            yield module, file


@dataclass(frozen=True)
class Copies:
    """Copies, in the shared scratch folder, of the files that a recipe names and of the modules that they import."""

    of: dict[str, str]
    """The path of each file's copy."""

    @classmethod
    def made(cls, recipe: dict[str, Any], scratch: Path) -> "Copies":
        """In the driver: copy the files."""
        named = code_files_in(recipe)
        copies = {}
        for number, folder in enumerate({file.parent for file in named if file.is_file()}):
            for module, file in _modules_in(folder, named):
                # For a loss, which travels as an object.
                ray.cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]
                copy = scratch / f"code-{number}" / file.relative_to(folder)
                copy.parent.mkdir(parents=True, exist_ok=True)
                copies[str(file)] = str(shutil.copyfile(file, copy))
        return cls(copies)

    def applied(self, value: Any) -> Any:
        """In a worker: return a recipe's values, with the copies in place of files that this machine lacks.

        A file that is there, and the same, is used where it is, since it may read others beside it.
        """
        if isinstance(value, dict):
            return {key: self.applied(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.applied, value))
        file, _, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        copy = self.of.get(file)
        if not copy or (Path(file).is_file() and Path(file).read_bytes() == Path(copy).read_bytes()):
            return value
        return f"{copy}:{name}"
