"""The groups that an evaluation has finished, kept until it is over so that it can go on after a stop."""

import contextlib
import json
import logging
from collections.abc import Sequence

from strop.durable import cache_folder
from strop.episodes.episode import Episode, scored
from strop.runs.episodes import as_row, from_row
from strop.runs.folder import FORMAT_VERSION

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, digest: str) -> None:
        """`digest` covers all that the evaluation depends on."""
        self.path = cache_folder("evaluations") / f"{digest}-v{FORMAT_VERSION}.jsonl"
        self.groups: dict[int, list[Episode]] = {}
        with contextlib.suppress(OSError), self.path.open("rb") as file:
            for line in file:
                with contextlib.suppress(ValueError):  # a kill cut it short
                    episodes = [from_row(row) for row in json.loads(line)]
                    self.groups[episodes[0].group] = episodes

    def add(self, group: Sequence[Episode]) -> None:
        """One with an outage is left out, and so is played again."""
        if len(scored(group)) < len(group):
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" + json.dumps(list(map(as_row, group))))
        except OSError as error:
            log.warning("Cannot write %s (%s), so this evaluation would not resume.", self.path, error.strerror)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            self.path.unlink()
