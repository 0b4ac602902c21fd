"""Saves and finds a run's checkpoints. Each appears whole or not at all, and is checksummed before it is used."""

import contextlib
import json
import logging
import os
import shutil
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

from strop.durable import PARTIAL, atomically, remove, writing
from strop.errors import InputError, RunError
from strop.runs.folder import FORMAT_VERSION, RunFolder, by_step, step_name

log = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True)
class Progress:
    """How far a run has got, in steps and in its data. Tasks are numbered in the order of training."""

    step: int = 0
    position: int = 0
    """How many tasks have been trained on or dropped."""
    pending: tuple[int, ...] = ()
    """The numbers of tasks that later ones have overtaken, and that are yet to be trained on."""
    kl_weight: float | None = None
    """The current coefficient of the KL penalty, which an adaptive controller changes from step to step."""

    def after(self, numbers: Iterable[int]) -> "Progress":
        """Return the progress after one more step, which used the tasks with these numbers."""
        used = set(numbers)
        end = self.position + len(self.pending)
        pending = tuple(number for number in (*self.pending, *range(end, max(used))) if number not in used)
        return replace(self, step=self.step + 1, position=self.position + len(used), pending=pending)

    def unused(self, tasks: Iterable[T]) -> Iterator[tuple[int, T]]:
        """Return the tasks that are still to come, each after its number, given all tasks in training order."""
        end = self.position + len(self.pending)
        return ((number, task) for number, task in enumerate(tasks) if number >= end or number in self.pending)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint folder whose files have passed their checksums."""

    path: Path
    progress: Progress

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def model(self) -> Path:
        """The policy's Hugging Face model folder, or with LoRA its adapter folder."""
        return self.path / "model"


@contextlib.contextmanager
def saving(run: RunFolder, progress: Progress, keep: int) -> Iterator[Path]:
    """Yield a folder to fill with a new checkpoint. Only once that is safe on disk do all but the last `keep` go."""
    folder = run.path / "checkpoints"
    with atomically(folder / step_name(progress.step)) as partial:
        partial.mkdir()
        yield partial
        files = [path for path in partial.rglob("*") if path.is_file()]
        checksums = {path.relative_to(partial).as_posix(): _checksum(path) for path in files}
        record = {"format_version": FORMAT_VERSION, **asdict(progress), "crc32": checksums}
        (partial / "checkpoint.json").write_text(json.dumps(record, indent=2, sort_keys=True) + "\n")
    with writing(folder):
        for old in list(by_step(folder).values())[:-keep]:
            remove(old.rename(old.with_name(f".{old.name}{PARTIAL}")))  # never half a checkpoint under a valid name


def newest_intact(run: RunFolder) -> Checkpoint | None:
    """Return the checkpoint to resume from, skipping damaged ones with a warning, or None if the run has none."""
    damage = []
    for path in reversed(by_step(run.path / "checkpoints").values()):
        try:
            checkpoint = _open(path)
        except RunError as error:
            damage.append(str(error))
            continue
        for problem in damage:
            log.warning("%s Using step %d instead.", problem, checkpoint.step)
        return checkpoint
    if damage:
        raise RunError(f"{' '.join(damage)} There is no intact one: restore a copy, or set another `output`.")
    return None


def choose(run: RunFolder, step: int | None) -> Checkpoint:
    """Return the checkpoint of `step`, or the last one, for its weights. Only their files are needed and verified.

    It never falls back to other weights than those asked for.
    """
    run.info()  # raises unless it is a run folder that this version can read
    paths = by_step(run.path / "checkpoints")
    if not paths:
        raise InputError(f"{run.path} has no checkpoint yet")
    if step is not None and step not in paths:
        raise InputError(f"{run.path} has no checkpoint of step {step}. It has: {', '.join(map(str, paths))}.")
    return _open(paths[max(paths) if step is None else step], within="model/")


def weights_of(path: str) -> str:
    """Resolve a model path: a run folder stands for its last checkpoint's model, and a checkpoint for its own."""
    if Path(path, "checkpoint.json").is_file():
        return str(_open(Path(path), within="model/").model.resolve())
    run = RunFolder(Path(path))
    return str(choose(run, None).model.resolve()) if run.exists else path


def pinned_base(run: RunFolder) -> Path | None:
    """Return the starting weights that `pin_base` has kept, if the run is bound to them.

    It is not until it has a checkpoint that builds on them: before that, it starts afresh.
    """
    base = run.path / "base"
    return base if base.is_dir() and by_step(run.path / "checkpoints") else None


def pin_base(run: RunFolder, model: Path) -> Path:
    """Keep a copy of another run's checkpoint that this run starts from, since that run may go on and prune it."""

    def link_or_copy(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:
            shutil.copyfile(source, target)

    base = run.path / "base"
    with atomically(base) as partial:
        shutil.copytree(model, partial, copy_function=link_or_copy)
        remove(base)
    return base


def _open(path: Path, within: str = "") -> Checkpoint:
    """Read a checkpoint's record and verify its files in `within`, or raise a RunError that names the damaged one."""
    name = "checkpoint.json"  # always the file that is being read, for the error message
    try:
        record = json.loads((path / name).read_bytes())
        progress = Progress(
            record["step"], record["position"], tuple(record.get("pending", ())), record.get("kl_weight")
        )
        for name, checksum in record["crc32"].items():
            if name.startswith(within) and _checksum(path / name) != checksum:
                raise ValueError
    except (OSError, ValueError, KeyError, TypeError) as error:
        problem = error.strerror if isinstance(error, OSError) else "it is not as it was written"
        raise RunError(f"The checkpoint file {path / name} is damaged: {problem}.") from None
    return Checkpoint(path, progress)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum
