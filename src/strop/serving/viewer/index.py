"""A row for each stored episode, and its text to search. It is kept in memory, and follows the run's files."""

import hashlib
import json
import re
import threading
from bisect import bisect_right
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from strop.episodes.messages import text_of
from strop.errors import RunError
from strop.runs import episodes
from strop.runs.episodes import Split

_PREVIEW_CHARS = 200
_CODEC = pa.Codec("zstd", 1)
SCHEMA = pa.schema(
    {
        **dict.fromkeys(("step", "row", "group", "turns", "tokens", "forks"), pa.int64()),
        **dict.fromkeys(("calls", "ok_calls", "failed_calls"), pa.int64()),
        **dict.fromkeys(("reward", "advantage", "seconds"), pa.float64()),
        **dict.fromkeys(("split", "stop", "task", "origin", "prompt", "reply"), pa.string()),
        "tools": pa.list_(pa.string()),
        "parts": pa.map_(pa.string(), pa.float64()),
    }
)


@dataclass(frozen=True)
class _File:
    table: pa.Table
    text: pa.Buffer
    """Of all its episodes, in lower case. They are so alike that it compresses to a small share."""
    ends: list[int]

    def has(self, words: bytes) -> np.ndarray:
        text, found = _CODEC.decompress(self.text, self.ends[-1], asbytes=True), np.zeros(len(self.ends), bool)
        place = text.find(words)
        while place >= 0:
            found[row := bisect_right(self.ends, place)] = True
            place = text.find(words, self.ends[row])
        return found


@dataclass(frozen=True)
class Snapshot:
    table: pa.Table
    files: list[_File]

    def has(self, words: str) -> np.ndarray:
        return np.concatenate([np.zeros(0, bool), *(file.has(_searchable(words)) for file in self.files)])


class Index:
    def __init__(self, run: Path, ungraded: Collection[str] = ()) -> None:
        """Episodes of the `ungraded` splits are stored with a reward of 0, which is no verdict."""
        self._run, self._ungraded, self._lock = run, ungraded, threading.Lock()
        self._files: dict[Path, _File] = {}
        self._stamps: dict[Path, tuple[int, int]] = {}
        self._snapshot: Snapshot | None = None
        self.problems: dict[Path, str] = {}
        self.files_left = self.changes = 0

    def refresh(self) -> Iterator[None]:
        """Reads what is new, the latest first, and yields after each file."""
        splits: tuple[Split, ...] = ("train", "eval")
        paths = {path: (step, split) for split in splits for step, path in episodes.files_of(self._run, split).items()}
        for gone in self._stamps.keys() - paths.keys():  # a resumed run sets steps aside
            del self._stamps[gone]
            self._put(gone, None)
        new = {path: stamp for path in paths if (stamp := _stamp(path)) and stamp != self._stamps.get(path)}
        self.files_left = len(new)
        for path in sorted(new, key=paths.__getitem__, reverse=True):
            self._stamps[path] = new[path]
            try:
                table, split = episodes.table_of(path), paths[path][1]
                self._put(path, _indexed(table.drop_columns(["reward"] * (split in self._ungraded)), split))
            except (RunError, KeyError, ValueError, TypeError) as error:
                self._put(path, None)
                self.problems[path] = str(error) if isinstance(error, RunError) else f"{path} cannot be read: {error!r}"
            self.files_left -= 1
            yield

    def snapshot(self) -> Snapshot:
        with self._lock:
            if not self._snapshot:
                files = list(self._files.values())
                table = pa.concat_tables([SCHEMA.empty_table(), *(file.table for file in files)])
                self._snapshot = Snapshot(table.combine_chunks(), files)
            return self._snapshot

    def _put(self, path: Path, file: _File | None) -> None:
        with self._lock:
            self._files.pop(path, None)
            self.problems.pop(path, None)
            if file and file.ends:
                self._files[path] = file
            self._snapshot = None
            self.changes += 1


def task_key(task: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(task, sort_keys=True).encode()).hexdigest()[:12]


def without_images(text: str) -> str:
    return re.sub(r"data:image/\w+;base64,[\w+/=]+", "(an image)", text)


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        return (stat := path.stat()).st_mtime_ns, stat.st_size
    except OSError:
        return None


def _indexed(table: pa.Table, split: Split) -> _File:
    """Ids and log-probabilities, which are most of a file, never become Python objects."""
    segments = pc.list_flatten(table["segments"])
    columns = [pc.struct_field(segments, name) for name in ("parent", "author", "text")]
    columns += [pc.list_value_length(pc.struct_field(segments, "ids")), pc.list_parent_indices(table["segments"])]
    trees: list[list[Any]] = [[] for _ in range(len(table))]
    for *segment, owner in zip(*(column.to_pylist() for column in columns), strict=True):
        trees[owner].append(segment)
    light = [name for name in table.column_names if name not in ("segments", "advantages", "turn_rewards")]
    rows, texts = table.select(light).to_pylist(), []
    for number, (row, tree, advantage) in enumerate(zip(rows, trees, _mean_advantages(table), strict=True)):
        task, messages, calls = json.loads(row["task"]), json.loads(row["messages"]), row["calls"]
        turns = [size for _, author, _, size in tree if author in ("policy", "demonstration")]
        parents = {parent for parent, *_ in tree} - {None}
        asked = [text_of(each) for each in messages if each["role"] == "user"]
        ok_calls = sum(call["status"] == "ok" for call in calls)
        said = [
            *(text for _, _, text, _ in tree),
            without_images(row["task"]),
            row["origin"],
            *map(": ".join, row["notes"]),
        ]
        texts.append(_searchable("\n".join([*said, *map(text_of, messages[-1:])])) + b"\0")
        row |= {"split": split, "row": number, "stop": row["stop_reason"], "parts": row["reward_parts"]}
        row |= {"task": task_key(task), "advantage": advantage, "tools": [call["tool"] for call in calls]}
        row |= {"turns": len(turns), "tokens": sum(turns), "forks": max(len(tree) - len(parents) - 1, 0)}
        row |= {"calls": len(calls), "ok_calls": ok_calls, "failed_calls": len(calls) - ok_calls}
        row |= {"prompt": "".join(asked[-1:])[:_PREVIEW_CHARS], "reply": row["reply"][:_PREVIEW_CHARS]}
    ends = list(accumulate(map(len, texts)))
    text = pa.py_buffer(_CODEC.compress(b"".join(texts), asbytes=True))
    return _File(pa.Table.from_pylist(rows, SCHEMA), text, ends)


def _mean_advantages(table: pa.Table) -> list[float | None]:
    if "advantages" not in table.column_names:
        return [None] * len(table)
    owners, values = (each(table["advantages"]).to_numpy() for each in (pc.list_parent_indices, pc.list_flatten))
    sums, counts = np.bincount(owners, values, len(table)), np.bincount(owners, minlength=len(table))
    return [float(total / count) if count else None for total, count in zip(sums, counts, strict=True)]


def _searchable(text: str) -> bytes:
    return text.replace("\0", " ").lower().encode(errors="replace")
