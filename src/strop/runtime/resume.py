"""Starts a run folder, or finds where to go on in it, and refuses if the recipe is now that of another experiment."""

import logging
import platform
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from strop.algorithms.user_code import own_code
from strop.config.plan import Plan, Purpose
from strop.config.recipe import Recipe
from strop.config.recipe_files import as_plain
from strop.config.resolve import resolve
from strop.durable import remove, write_text, writing
from strop.errors import InputError, shorten
from strop.models.loading.files import fingerprint
from strop.plugins import version_of
from strop.runs import checkpoints
from strop.runs.checkpoints import Checkpoint
from strop.runs.folder import RunFolder

log = logging.getLogger(__name__)

_PACKAGES = ("strop", "torch", "transformers", "tokenizers", "peft", "math-verify")


def find_checkpoint(folder: RunFolder, plan: Plan) -> Checkpoint | None:
    """It changes nothing on disk."""
    if folder.is_evaluation:
        raise InputError(f"output: {folder.path} holds an evaluation. Choose another folder.")
    if not folder.exists or not (checkpoint := checkpoints.newest_intact(folder)):
        return None
    info, identity = folder.info(), _identity(plan)
    if info.get("reward_failed"):  # mending the reward is how such a run goes on
        identity["reward"] = info["identity"]["reward"]
    if differences := _differences(info["identity"], identity):
        raise InputError(
            f"{folder.path} holds another experiment:\n  " + "\n  ".join(differences) + "\n"
            "Set a new `output`. To start from this run's weights, also set `model` to its folder."
        )
    return checkpoint


def begin(folder: RunFolder, plan: Plan, checkpoint: Checkpoint | None) -> Plan:
    """Record this start in the run folder, and return the plan to train by."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    info = folder.info() if folder.exists else {"created": now, "starts": []}
    recipe, identity = as_plain(plan.recipe), _identity(plan)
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
    current = {"identity": identity, "recipe": recipe, "dropped_rows": {"overlong": plan.train_tasks.dropped}}
    folder.write_info({"created": info["created"], **current, "starts": [*info["starts"], start]})
    describe(folder, plan)
    if not plan.starts_from_a_run:
        return plan
    # That run may prune its checkpoint, so this one keeps the weights that it starts from.
    base = checkpoints.pin_base(folder, Path(plan.model.path)).resolve()
    return replace(plan, model=plan.model.model_copy(update={"path": str(base)}))


def describe(folder: RunFolder, plan: Plan) -> None:
    """Writes what it takes to read the folder's episodes."""
    write_text(folder.path / "recipe.yaml", yaml.safe_dump(as_plain(plan.recipe), sort_keys=False, allow_unicode=True))
    write_text(folder.path / "tokenizer.json", plan.prompts.tokenizer.backend_tokenizer.to_str())


def resolve_trained(
    recipe: Recipe, purpose: Purpose, run: RunFolder | None, step: int | None
) -> tuple[Plan, Checkpoint | None]:
    """Return the plan for using a run's checkpoint without training it, or without a run, the recipe's own model."""
    if step is not None and not run:
        raise InputError("Only a run folder has steps to choose from, and this is a recipe.")
    checkpoint = checkpoints.choose(run, step) if run else None
    if checkpoint and not recipe.model.lora:  # the model that it started from is not needed, and may be gone
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"path": str(checkpoint.model)})})
    plan = resolve(recipe, purpose, run)
    # An adapter means nothing on other weights than those that it was trained on.
    if run and plan.model.lora and fingerprint(plan.model.path) != run.info()["identity"]["model"]["path"]:
        raise InputError(f"model: {plan.model.path} no longer has the weights that {run.path} was trained on")
    return plan, checkpoint


def note_reward_failure(folder: RunFolder) -> None:
    folder.write_info(folder.info() | {"reward_failed": True})


def _identity(plan: Plan) -> dict[str, Any]:
    """By content rather than by path, so that a run can move to another machine."""
    recipe = plan.recipe
    algorithm = as_plain(recipe.algorithm.resolved())
    algorithm |= {key: code.fingerprint() for key, code in own_code(plan.algorithm).items()}
    algorithm["teacher"] = [{"name": name, "path": fingerprint(path)} for name, path in plan.teachers.paths.items()]
    # As text, so that a new entry is a difference.
    algorithm |= {key: str(sorted(algorithm[key].items())) for key in ("parts", "reject")}
    return {
        "model": {"path": fingerprint(plan.model.path), "lora": as_plain(recipe.model)["lora"]},
        "data": {"train": plan.train_tasks.fingerprint},
        "reward": [reward.identity() for reward in plan.runner.grader.rewards],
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
