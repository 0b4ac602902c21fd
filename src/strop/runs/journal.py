"""Lets an evaluation resume after a stop, by keeping the groups that it has finished."""

import contextlib
import json
import logging
from collections.abc import Sequence
from dataclasses import replace

from strop.durable import cache_folder
from strop.episodes.episode import Episode, scored
from strop.runs.episodes import as_row, from_row
from strop.runs.folder import FORMAT_VERSION

log = logging.getLogger(__name__)


class EvaluationJournal:
    """A file in the cache to which an evaluation appends each finished group, and which it deletes at its end."""

    def __init__(self, digest: str) -> None:
        """`digest` is a hash of everything that the evaluation's episodes depend on."""
        self.path = cache_folder("evaluations") / f"{digest}-v{FORMAT_VERSION}.jsonl"
        self.groups: dict[int, list[Episode]] = {}
        """The groups that earlier attempts at this evaluation finished, by their number."""
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # a kill cut it short
                    episodes = [from_row(row) for row in json.loads(line)]
                    for episode in episodes:
                        episode.task = episodes[0].task
                    self.groups[episodes[0].group] = episodes

    def add(self, group: Sequence[Episode]) -> None:
        """Record a group, unless it had an outage: such a group is rolled out again on resuming."""
        if len(scored(group)) < len(group):
            return
        first, *others = group
        rows = [as_row(first), *(as_row(replace(episode, task={})) for episode in others)]  # they share one task
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps(rows))
        except OSError as error:
            log.warning("Cannot write %s (%s), so this evaluation would not resume.", self.path, error.strerror)

    def discard(self) -> None:
        """Delete the file, once the evaluation is over."""
        with contextlib.suppress(OSError):
            self.path.unlink()
