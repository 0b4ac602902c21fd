"""Starts or resumes a run folder, and refuses to resume it with the recipe of another experiment."""

import logging
import platform
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import yaml

from strop.algorithms.settings import AlgorithmSettings
from strop.algorithms.user_code import user_functions
from strop.config.plan import Plan, Purpose
from strop.config.recipe import Recipe
from strop.config.recipe_files import as_plain
from strop.config.resolve import resolve
from strop.durable import remove, write_text, writing
from strop.errors import InputError, shorten
from strop.models.loading.files import fingerprint
from strop.plugins import version_of
from strop.rewards.built_in import with_later_keys
from strop.runs import checkpoints
from strop.runs.checkpoints import Checkpoint
from strop.runs.folder import RunFolder

log = logging.getLogger(__name__)

_PACKAGES = ("strop", "torch", "transformers", "tokenizers", "peft", "math-verify")


def find_checkpoint(folder: RunFolder, plan: Plan) -> Checkpoint | None:
    """Return the checkpoint to resume from, if there is one, without changing anything on disk.

    It raises an InputError if the folder's run has another model, other training data, rewards, algorithm or seed.
    """
    if folder.is_evaluation:
        raise InputError(f"output: {folder.path} holds an evaluation. Choose another folder.")
    checkpoint = checkpoints.newest_intact(folder) if folder.exists else None
    if not checkpoint:
        return None
    info = folder.info()
    stored, identity = _respelled(info["identity"]), _identity(plan)
    stored["reward"] = list(map(with_later_keys, stored["reward"]))
    if info.get("reward_failed"):  # mending the reward is how such a run goes on
        identity["reward"] = stored["reward"]
    differences = _differences(stored, identity)
    if differences:
        raise InputError(
            f"{folder.path} holds another experiment:\n  " + "\n  ".join(differences) + "\n"
            "Set a new `output`. To start from this run's weights, also set `model` to its folder."
        )
    return checkpoint


def begin(folder: RunFolder, plan: Plan, checkpoint: Checkpoint | None) -> Plan:
    """Record this start in the run folder, and return the plan to train by."""
    now = datetime.now(UTC).isoformat(timespec="seconds")
    info: dict[str, Any] = folder.info() if folder.exists else {"created": now, "starts": []}
    recipe, identity = as_plain(plan.recipe), _identity(plan)
    changes = []
    if checkpoint:
        changes += _differences(_respelled(info["recipe"]), recipe)
        changes += _differences(_respelled(info["identity"]), identity)
        log.info("Resuming from step %d.%s", checkpoint.step, "".join(f"\n  {change}" for change in changes))
    if folder.exists:
        aside = folder.set_aside(checkpoint.step + 1 if checkpoint else 0)
        if aside:
            log.info("Metrics and episodes that no checkpoint covers were moved to %s", aside)
    if not checkpoint:
        with writing(folder.path):
            remove(folder.path / "base")  # the weights that were pinned by a start that never reached a checkpoint

    versions = {"python": platform.python_version()} | {name: version_of(name) for name in _PACKAGES}
    start = {"time": now, "step": checkpoint.step if checkpoint else 0, "versions": versions, "changes": changes}
    folder.write_info(
        {
            "created": info["created"],
            "identity": identity,
            "recipe": recipe,
            "dropped_rows": {"overlong": plan.train_tasks.dropped},
            "starts": [*info["starts"], start],
        }
    )
    describe(folder, plan)
    if not plan.starts_from_a_run:
        return plan
    # That run may prune its checkpoint, so this one keeps the weights that it starts from.
    base = checkpoints.pin_base(folder, Path(plan.model.path)).resolve()
    return replace(plan, model=plan.model.model_copy(update={"path": str(base)}))


def describe(folder: RunFolder, plan: Plan) -> None:
    """Write the recipe and the tokenizer into the folder, which is what it takes to read its episodes."""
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
    """Record that a bug in a reward has stopped the run, so that it may resume with a changed reward."""
    folder.write_info(folder.info() | {"reward_failed": True})


def _identity(plan: Plan) -> dict[str, Any]:
    """Return what a resume may not change. Files count by content, so that a run can move to another machine."""
    recipe = plan.recipe
    algorithm = as_plain(recipe.algorithm.resolved())
    algorithm |= {key: code.fingerprint() for key, code in user_functions(plan.algorithm).items()}
    algorithm["teacher"] = [{"name": name, "path": fingerprint(path)} for name, path in plan.teachers.paths.items()]
    # These mappings are compared as text, so that a new entry is a difference.
    algorithm |= {key: str(sorted(algorithm[key].items())) for key in ("parts", "reject")}
    return {
        "model": {"path": fingerprint(plan.model.path), "lora": as_plain(recipe.model)["lora"]},
        "data": {"train": plan.train_tasks.fingerprint},
        "reward": [reward.identity() for reward in plan.runner.grader.rewards],
        "algorithm": algorithm,
        "seed": recipe.seed,
    }


def _respelled(stored: dict[str, Any]) -> dict[str, Any]:
    """Return a stored identity or recipe with the documented spellings, without which a key would go uncompared."""
    return stored | {"algorithm": AlgorithmSettings.respelled(stored["algorithm"])}


def _differences(old: Any, new: Any, key: str = "") -> list[str]:
    """Return a line for each value that differs. A key that one side lacks is none: a later strop may know more."""
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        lines = []
        for name in old:
            if name in new:
                lines += _differences(old[name], new[name], f"{key}.{name}")
        return lines
    if old == new:
        return []
    return [f"{key.removeprefix('.')}: was {shorten(str(old))}, is now {shorten(str(new))}"]
