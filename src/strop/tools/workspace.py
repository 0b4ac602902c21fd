"""An episode's workspace: a sandbox whose files last from one tool call to the next."""

import contextlib
from collections.abc import AsyncIterator

from strop.episodes.episode import Episode
from strop.errors import RunError
from strop.sandbox.files import changes_in, files_of
from strop.sandbox.pool import SandboxPool
from strop.sandbox.sandbox import FileError, Sandbox


@contextlib.asynccontextmanager
async def workspace_for(episode: Episode, sandboxes: SandboxPool) -> AsyncIterator[Sandbox]:
    """Yield a sandbox that holds the row's files. Afterwards, store the changes to them in the episode's notes."""
    files = files_of(episode.task, sandboxes.settings.files_field)
    async with sandboxes.workspace() as sandbox:
        if not files:
            yield sandbox
            return
        try:
            await sandbox.write(files)
        except FileError as error:
            raise RunError(f"The files of {episode.origin} cannot be put in a workspace: {error}") from None
        yield sandbox
        episode.notes |= await changes_in(sandbox, files)
