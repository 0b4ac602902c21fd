"""Copies metrics to TensorBoard, Weights & Biases and MLflow. Each has a thread, so none can stop or slow a run."""

import contextlib
import hashlib
import importlib.util
import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

import pydantic

from strop.errors import InputError, shorten
from strop.plugins import WithPlugins
from strop.settings import Settings

log = logging.getLogger(__name__)

_MAX_CLOSING_S = 60.0

Write = Callable[[int, dict[str, float]], None]


class TrackerSettings(Settings):
    short_form: ClassVar[str] = "use"

    use: Literal["tensorboard", "wandb", "mlflow"]
    project: str = "strop"
    names: Literal["verl"] | None = None
    """Whose names the main metrics also get."""

    @pydantic.model_validator(mode="after")
    def _applicable(self) -> Self:
        if self.use == "tensorboard" and self.project != "strop":
            raise ValueError("tensorboard has no projects: it writes into the run folder")
        return self


@dataclass(frozen=True)
class Tracked:
    """What trackers are told of a run."""

    folder: Path
    created: str
    recipe: dict[str, Any]
    first_step: int
    """Of those that are still to come. An earlier start may have logged some of them."""

    @property
    def id(self) -> str:
        return hashlib.sha256(f"{self.folder.name} {self.created}".encode()).hexdigest()[:16]


@contextlib.contextmanager
def _tensorboard(run: Tracked, project: str) -> Iterator[Write]:
    from torch.utils.tensorboard import SummaryWriter

    def write(step: int, values: dict[str, float]) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(str(run.folder / "tensorboard"), purge_step=run.first_step) as writer:
        yield write


@contextlib.contextmanager
def _wandb(run: Tracked, project: str) -> Iterator[Write]:
    import wandb

    with wandb.init(
        project=project,
        name=run.folder.name,
        id=run.id,
        dir=run.folder,
        config=run.recipe,
        resume="allow",
        reinit="create_new",
        settings={"console": "off"},
    ) as tracked:
        tracked.define_metric("*", step_metric="step")  # its own counter could not go back to a checkpoint's step
        yield lambda step, values: tracked.log({"step": step} | values)


@contextlib.contextmanager
def _mlflow(run: Tracked, project: str) -> Iterator[Write]:
    import mlflow

    client = mlflow.MlflowClient(os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{run.folder / 'mlflow.db'}")
    known = client.get_experiment_by_name(project)
    experiment = known.experiment_id if known else client.create_experiment(project)
    earlier = client.search_runs([experiment], f"tags.strop_id = '{run.id}'")
    id = (earlier or [client.create_run(experiment, tags={"strop_id": run.id}, run_name=run.folder.name)])[
        0
    ].info.run_id
    if not earlier:
        client.log_batch(
            id, params=[mlflow.entities.Param(key, shorten(str(each), 400)) for key, each in run.recipe.items()]
        )

    def write(step: int, values: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        allowed = {re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")): value for name, value in values.items()}
        client.log_batch(id, [mlflow.entities.Metric(name, value, now, step) for name, value in allowed.items()])

    yield write
    client.set_terminated(id)


_OPEN = {"tensorboard": _tensorboard, "wandb": _wandb, "mlflow": _mlflow}


def check_installed(tracker: TrackerSettings) -> None:
    if not importlib.util.find_spec(tracker.use):
        raise InputError(f"trackers: {tracker.use} is not installed. Run `pip install {tracker.use}`.")


@contextlib.contextmanager
def tracking(trackers: Sequence[TrackerSettings], run: Tracked) -> Iterator[Callable[[int, dict[str, Any]], None]]:
    queues: list[queue.SimpleQueue[tuple[int, dict[str, float]] | None]] = [queue.SimpleQueue() for _ in trackers]
    threads = [
        threading.Thread(target=_serve, args=(tracker, run, iter(own.get, None)), name=tracker.use, daemon=True)
        for tracker, own in zip(trackers, queues, strict=True)
    ]

    def track(step: int, metrics: dict[str, Any]) -> None:
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float) and name != "step"}
        for own in queues:
            own.put((step, numbers))

    for thread in threads:
        thread.start()
    try:
        yield track
    finally:
        deadline = time.monotonic() + _MAX_CLOSING_S
        for own in queues:
            own.put(None)
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                log.warning("The tracker %s did not finish in time. metrics.jsonl has every step.", thread.name)


def _serve(tracker: TrackerSettings, run: Tracked, lines: Iterator[tuple[int, dict[str, float]]]) -> None:
    def warn(error: BaseException) -> None:
        cause = shorten(str(error) or repr(error), 300)
        log.warning("The tracker %s failed. The run goes on, and metrics.jsonl has every step. %s", tracker.use, cause)

    try:
        check_installed(tracker)
        named = tracker.names and WithPlugins("metric_names", {})[tracker.names]
        with _OPEN[tracker.use](run, tracker.project) as write:
            for step, values in lines:
                try:
                    write(step, named(step, values) if named else values)
                except Exception as error:  # its server may come back
                    warn(error)
    except (Exception, SystemExit) as error:
        warn(error)
