"""The files that a row gives its workspace, and what an episode changed in them."""

import functools
import hashlib
import json
from pathlib import Path, PurePosixPath
from typing import Any

from strop.errors import InputError, shorten
from strop.sandbox.sandbox import FileError, Sandbox

CHANGES_NOTE = "changes"
"""The episode's note that has, as JSON, the new text of each changed file, and null for a deleted one."""

Files = dict[str, bytes]

_MAX_BYTES = 64 * 2**20
_IGNORED = {".git", "__pycache__", ".pytest_cache"}
_MAX_CHANGES_CHARS = 4 * 2**20
# Small files first, so that a stray large one does not crowd out a fix.
_CHANGES = f"""
import hashlib, json, os, sys
before, paths, changes, left_out, room = json.load(sys.stdin), [], {{}}, [], {_MAX_CHANGES_CHARS}
for folder, folders, names in os.walk("."):
    folders[:] = set(folders) - {_IGNORED}
    paths += filter(os.path.isfile, (os.path.normpath(os.path.join(folder, name)) for name in names))
for path in sorted(paths, key=os.path.getsize):
    known = before.pop(path, None)
    try:
        with open(path, "rb") as file:
            data = file.read({_MAX_BYTES})
        if known != hashlib.sha256(data).hexdigest():
            if (size := len(json.dumps([path, text := data[: room + 1].decode(errors="surrogateescape")]))) > room:
                raise OSError
            changes[path], room = text, room - size
    except OSError:
        left_out.append(path)
print(json.dumps([changes | dict.fromkeys(before), left_out[:20]], sort_keys=True))
"""


def files_of(row: dict[str, Any], field: str | None) -> Files:
    """The field maps paths to text, or names a folder."""
    given = row.get(field) if field else None
    if isinstance(given, str) and given.lstrip().startswith("{"):  # a CSV cell
        try:
            given = json.loads(given)
        except ValueError as error:
            raise InputError(f"the field {field!r} is not valid JSON: {error}") from None
    if not given:
        return {}
    if isinstance(given, str):
        return _in_folder(Path(given).expanduser().resolve())
    if not isinstance(given, dict) or not all(isinstance(text, str) for text in given.values()):
        raise InputError(
            f"the field {field!r} must map paths to text, or name a folder, not {shorten(repr(given), 60)}. "
            "If it is something else, set `sandbox.files_field: null`."
        )
    return {inside(path): text.encode(errors="replace") for path, text in given.items()}


def inside(path: str) -> str:
    plain = PurePosixPath(path)
    if plain.is_absolute() or ".." in plain.parts or not plain.parts or "\0" in path:
        raise InputError(f"{path!r} is not a path inside the workspace")
    return str(plain)


@functools.lru_cache(maxsize=16)
def _in_folder(folder: Path) -> Files:
    if not folder.is_dir():
        raise InputError(f"there is no folder {shorten(str(folder))} to fill the workspace from")
    paths = [
        path for path in folder.rglob("*") if path.is_file() and _IGNORED.isdisjoint(path.relative_to(folder).parts)
    ]
    if outside := [path for path in paths if not path.resolve().is_relative_to(folder)]:
        raise InputError(f"{outside[0]} is a link that leads out of its folder")
    if sum(path.stat().st_size for path in paths) > _MAX_BYTES:
        raise InputError(f"{folder} holds more than {_MAX_BYTES // 2**20} MB")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths)}


async def changes_in(sandbox: Sandbox, files: Files) -> dict[str, str]:
    """As an episode's notes."""
    hashes = {path: hashlib.sha256(data).hexdigest() for path, data in files.items()}
    try:
        changes, left_out = json.loads(await sandbox.output_of(_CHANGES, json.dumps(hashes)))
    except FileError as error:  # the policy's doing
        changes, left_out = {}, [f"all, since {error}"]
    return {CHANGES_NOTE: json.dumps(changes)} | ({f"{CHANGES_NOTE}_left_out": ", ".join(left_out)} if left_out else {})


def with_changes(files: Files, changes: str) -> Files:
    changed = files | {
        inside(path): text and text.encode(errors="surrogateescape") for path, text in json.loads(changes).items()
    }
    return {path: data or b"" for path, data in changed.items() if data is not None}
