"""The built-in `editor`, for the files in an episode's workspace."""

from typing import ClassVar, Literal

from strop.sandbox.sandbox import FileError, Sandbox
from strop.tools.built_in.sandboxed import InWorkspace
from strop.tools.provider import Context, ToolSettings
from strop.tools.result import Observation

_VIEW_LINES = 200


class EditorSettings(ToolSettings):
    """The tool `editor`: it views a file in the episode's workspace, writes it, or replaces one passage in it."""

    is_service: ClassVar[bool] = True
    inapplicable_keys: ClassVar[set[str]] = {"in_process", "max_memory_mb", "timeout_s"}

    @property
    def needs_workspace(self) -> bool:
        return True


class Editor(InWorkspace):
    """Offers the function `editor` on each episode's workspace."""

    def __init__(self, settings: EditorSettings, context: Context) -> None:
        super().__init__(settings, context, editor)


# The model is shown this function's docstring, so a change to it changes every prompt.
async def editor(
    action: Literal["view", "write", "replace"],
    path: str,
    text: str | None = None,
    old_text: str = "",
    line: int = 1,
    *,
    workspace: Sandbox,
) -> str | Observation:
    """View a file in your workspace, write it whole, or replace one passage in it.

    Args:
        text: The new text.
        old_text: The passage to replace. It must occur exactly once.
        line: Where the view starts.
    """
    try:
        if action == "view":
            return _view((await workspace.read(path)).decode(errors="replace"), line)
        if text is None:
            raise FileError(f"{action} needs `text`")
        data = text.encode()
        if action == "replace":
            data = _replaced(await workspace.read(path), old_text.encode(), data)
        await workspace.write({path: data})
    except FileError as error:
        return Observation(f"Error: {error}", status="error")
    return f"Wrote {path}."


def _view(text: str, first_line: int) -> str:
    """Return a page of numbered lines. They count from 1."""
    lines = text.removesuffix("\n").split("\n")
    if not 1 <= first_line <= len(lines):
        raise FileError(f"the file has {len(lines)} line(s)")
    rest = lines[first_line - 1 :]
    shown = [f"{number}\t{line}" for number, line in enumerate(rest[:_VIEW_LINES], first_line)]
    if len(rest) > _VIEW_LINES:
        shown.append(f"[{len(rest) - _VIEW_LINES:,} more lines]")
    return "\n".join(shown)


def _replaced(data: bytes, old: bytes, new: bytes) -> bytes:
    if old not in data and b"\r\n" in data:  # a model writes \n whatever the file's line ends are
        old = old.replace(b"\n", b"\r\n")
        new = new.replace(b"\n", b"\r\n")
    if not old:
        raise FileError("replace needs `old_text`")
    count = data.count(old)
    if count != 1:
        raise FileError(f"`old_text` occurs {count} times in the file, and must occur once")
    return data.replace(old, new)
