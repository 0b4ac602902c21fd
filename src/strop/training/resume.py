"""Starts a run folder, or finds where to go on in it, and refuses if the recipe is now that of another experiment."""

import logging
import platform
from datetime import UTC, datetime
from typing import Any

import yaml

from strop.algorithms.own import own_code
from strop.data.tasks import Tasks
from strop.durable import remove, write_text, writing
from strop.errors import InputError, shorten
from strop.models.files import fingerprint
from strop.plugins import version_of
from strop.runs import checkpoints
from strop.runs.checkpoints import Checkpoint
from strop.runs.folder import RunFolder
from strop.training.recipe_files import as_plain
from strop.training.setup import Setup

log = logging.getLogger(__name__)

_PACKAGES = ("strop", "torch", "transformers", "tokenizers", "peft", "math-verify")


def find_checkpoint(folder: RunFolder, setup: Setup, tasks: Tasks) -> Checkpoint | None:
    """It changes nothing on disk."""
    if folder.is_evaluation:
        raise InputError(f"output: {folder.path} holds an evaluation. Choose another folder.")
    if not folder.exists or not (checkpoint := checkpoints.newest_intact(folder)):
        return None
    info, identity = folder.info(), _identity(setup, tasks)
    if info.get("reward_failed"):  # mending the reward is how such a run goes on
        identity["reward"] = info["identity"]["reward"]
    if differences := _differences(info["identity"], identity):
        raise InputError(
            f"{folder.path} holds another experiment:\n  " + "\n  ".join(differences) + "\n"
            "Set a new `output`. To start from this run's weights, also set `model` to its folder."
        )
    return checkpoint


def begin(folder: RunFolder, setup: Setup, tasks: Tasks, checkpoint: Checkpoint | None) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    info = folder.info() if folder.exists else {"created": now, "starts": []}
    recipe, identity = as_plain(setup.recipe), _identity(setup, tasks)
    changes = []
    if checkpoint:
        changes = _differences(info["recipe"], recipe) + _differences(info["identity"], identity)
        log.info("Resuming from step %d.%s", checkpoint.step, "".join(f"\n  {change}" for change in changes))
    if folder.exists and (aside := folder.set_aside(checkpoint.step + 1 if checkpoint else 0)):
        log.info("Metrics and episodes that no checkpoint covers were moved to %s", aside)
    if not checkpoint:
        with writing(folder.path):
            remove(folder.path / "base")  # of a start that came to nothing
    versions = {"python": platform.python_version()} | {name: version_of(name) for name in _PACKAGES}
    start = {"time": now, "step": checkpoint.step if checkpoint else 0, "versions": versions, "changes": changes}
    current = {"identity": identity, "recipe": recipe, "dropped_rows": {"overlong": tasks.dropped}}
    folder.write_info({"created": info["created"], **current, "starts": [*info["starts"], start]})
    describe(folder, setup)


def describe(folder: RunFolder, setup: Setup) -> None:
    """Writes what it takes to read the folder's episodes."""
    write_text(folder.path / "recipe.yaml", yaml.safe_dump(as_plain(setup.recipe), sort_keys=False, allow_unicode=True))
    write_text(folder.path / "tokenizer.json", setup.tokenizer.backend_tokenizer.to_str())


def check_base(folder: RunFolder, setup: Setup) -> None:
    """An adapter means nothing on other weights than those it was trained on."""
    if setup.model.lora and fingerprint(setup.model.path) != folder.info()["identity"]["model"]["path"]:
        raise InputError(f"model: {setup.model.path} no longer has the weights that {folder.path} was trained on")


def note_reward_failure(folder: RunFolder) -> None:
    folder.write_info(folder.info() | {"reward_failed": True})


def _identity(setup: Setup, tasks: Tasks) -> dict[str, Any]:
    """By content rather than by path, so that a run can move to another machine."""
    recipe = setup.recipe
    algorithm = as_plain(recipe.algorithm.resolved())
    algorithm |= {key: code.fingerprint() for key, code in own_code(setup.algorithm).items()}
    algorithm["teacher"] = [{"name": name, "path": fingerprint(path)} for name, path in setup.teachers.paths.items()]
    # As text, so that a new entry is a difference.
    algorithm |= {key: str(sorted(algorithm[key].items())) for key in ("parts", "reject")}
    return {
        "model": {"path": fingerprint(setup.model.path), "lora": as_plain(recipe.model)["lora"]},
        "data": {"train": tasks.fingerprint},
        "reward": [reward.identity() for reward in setup.runner.grader.rewards],
        "algorithm": algorithm,
        "seed": recipe.seed,
    }


def _differences(old: Any, new: Any, key: str = "") -> list[str]:
    """Keys that only one side has are no difference: a later strop may know more of them."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        return [line for name in old if name in new for line in _differences(old[name], new[name], f"{key}.{name}")]
    return [] if old == new else [f"{key[1:]}: was {shorten(str(old))}, is now {shorten(str(new))}"]
