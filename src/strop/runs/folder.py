"""The run folder: its description, its metrics, and the lock that keeps out a second writer."""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from strop.durable import PARTIAL, remove, write_text, writing
from strop.errors import InputError, RunError

FORMAT_VERSION = 1
"""Of everything in a run folder. A change needs a migration, and a test that opens the old version."""

Metrics = dict[str, Any]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def exists(self) -> bool:
        return (self.path / "run.json").is_file()

    @property
    def is_evaluation(self) -> bool:
        """What `strop eval --output` wrote: episodes and metrics, and no weights."""
        return self.exists and "evaluation" in self.info()

    def info(self) -> dict[str, Any]:
        if not self.exists:
            raise InputError(f"{self.path} is not a run folder: it has no run.json")
        try:
            info: dict[str, Any] = json.loads((self.path / "run.json").read_bytes())
            version = int(info["format_version"])
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{self.path / 'run.json'} is damaged, or is not strop's ({error!r})") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{self.path} has format version {version}, from a newer strop. Upgrade strop to open it.")
        return info

    def write_info(self, info: dict[str, Any]) -> None:
        write_text(self.path / "run.json", json.dumps({**info, "format_version": FORMAT_VERSION}, indent=2) + "\n")

    @contextlib.contextmanager
    def lock(self) -> Iterator[None]:
        """Makes the folder if need be. The system lets go of the lock when its holder dies."""
        if self.path.is_file() or (
            not self.exists and any(not each.name.startswith(".") for each in self.path.glob("*"))
        ):
            raise InputError(f"output: {self.path} already holds something that is not a run. Choose another folder.")
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                raise RunError(
                    f"Another process is training in {self.path}. Stop it, or set another `output`."
                ) from None
        try:
            for leftover in [*self.path.glob(f".*{PARTIAL}"), *self.path.glob(f"*/.*{PARTIAL}")]:
                remove(leftover)
            yield
        finally:
            lock.release()

    def metrics(self) -> list[Metrics]:
        return [line for _, line in self._metric_lines() if line]

    def append_metrics(self, line: Metrics) -> None:
        with writing(path := self.path / "metrics.jsonl"), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
            file.flush()
            os.fsync(file.fileno())

    def add_metrics(self, step: int, more: Metrics) -> None:
        """Adds to a step's line."""
        lines = {line["step"]: line for line in self.metrics()}
        lines.setdefault(step, {"step": step}).update(more)
        write_text(self.path / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in lines.values()))

    def set_aside(self, from_step: int) -> Path | None:
        """Moves all that was stored from this step on out of the way, and says where to. Nothing is deleted."""
        kept, later = "", ""
        for text, line in self._metric_lines():
            if line and line["step"] < from_step:
                kept += text
            else:
                later += text
        stored = [by_step(self.path / part) for part in ("checkpoints", "episodes", "eval")]
        moved = [path for paths in stored for step, path in paths.items() if step >= from_step]
        if not (later or moved):
            return None
        aside = next(path for n in itertools.count(1) if not (path := self.path / "set-aside" / str(n)).exists())
        write_text(aside / "metrics.jsonl", later)
        with writing(aside):
            for path in moved:
                (aside / path.parent.name).mkdir(exist_ok=True)
                path.rename(aside / path.parent.name / path.name)
        write_text(self.path / "metrics.jsonl", kept)
        return aside

    def _metric_lines(self) -> Iterator[tuple[str, Metrics | None]]:
        """None stands for a line that a kill or a full disk cut short."""
        path = self.path / "metrics.jsonl"
        for text in path.read_text("utf-8", errors="replace").splitlines(keepends=True) if path.exists() else ():
            try:
                yield text, json.loads(text) if text.endswith("\n") else None
            except ValueError:
                yield text, None


def by_step(folder: Path) -> dict[int, Path]:
    """The entries named `step-N`, in order."""
    named = {path: path.name.removeprefix("step-").removesuffix(".parquet") for path in folder.glob("step-*")}
    return dict(sorted((int(number), path) for path, number in named.items() if number.isdecimal()))


def step_name(step: int) -> str:
    return f"step-{step:06d}"
