"""A recipe that means what verl's keys mean, with verl's defaults where ours differ."""

import math
import re
from typing import Any

from strop.compat.importing import episodes
from strop.compat.importing.algorithm import algorithm
from strop.compat.importing.episodes import located
from strop.compat.importing.keys import Keys
from strop.compat.importing.launch import Launch
from strop.errors import InputError
from strop.settings import listed

_TRACKERS = ("wandb", "tensorboard", "mlflow")


def recipe(keys: Keys, launch: Launch) -> dict[str, Any]:
    made = _supervised(keys, launch) if "sft" in launch.trainer else _reinforced(keys, launch)
    nodes, gpus = (keys.take(f"trainer.{key}", 1, "cluster.learners") for key in ("nnodes", "n_gpus_per_node"))
    if nodes * gpus > 1:
        made["cluster"] = {"learners": nodes * gpus} | ({"address": "auto"} if nodes > 1 else {})
    if (seed := keys.take(keys.first("data.seed", "trainer.seed"), None, "seed")) is not None:
        made["seed"] = seed
    keys.only("data.shuffle", True, "rows are always shuffled")
    keys.only("trainer.val_only", False, "run `strop eval` on the recipe", matters=False)
    return made | _records(keys, launch)


def _reinforced(keys: Keys, launch: Launch) -> dict[str, Any]:
    prompt, response = (
        keys.take(f"data.max_{part}_length", 512, "the token limits") for part in ("prompt", "response")
    )
    if min(prompt, response) < 1:
        raise InputError("data.max_prompt_length and data.max_response_length must be at least 1")
    is_verltool = bool(keys.under("A.agent.")) and keys.take("A.agent.enable_agent", True, "tools")
    parts, turns = (episodes.of_verltool if is_verltool else episodes.of_verl)(keys, launch)
    if is_verltool:
        prompt = keys.take("A.agent.max_prompt_length", prompt, "data.max_prompt_tokens")
        response = keys.take("A.agent.max_response_length", response, "rollout.max_response_tokens")
    per_turn = min(keys.take("A.agent.max_action_length", response, "rollout.max_tokens_per_turn"), response)
    if not is_verltool:
        keys.idle("the agent is off", *keys.under("A.agent."))

    reward, answer_field = episodes.reward(keys, launch)
    data = _files(keys, launch) | _fields(keys, prompt_key="prompt", image_key="images") | {"max_prompt_tokens": prompt}
    data |= {"overlong": "drop"} if keys.take("data.filter_overlong_prompts", False, "data.overlong") else {}
    data |= {"answer_field": answer_field} if answer_field else {}
    for key in keys.under(prefix := "data.apply_chat_template_kwargs."):
        arguments = parts.setdefault("chat", {}).setdefault("template_args", {})
        arguments[key.removeprefix(prefix)] = keys.take(key, None, "chat.template_args")

    rollout = {"samples_per_task": keys.take("A.rollout.n", 1, "rollout.samples_per_task"), "max_turns": turns}
    rollout |= {"max_tokens_per_turn": per_turn if is_verltool else response, "max_context_tokens": prompt + response}
    rollout |= {"max_response_tokens": response} if turns > 1 else {}
    if (temperature := keys.take("A.rollout.temperature", 1.0, "rollout.temperature")) != 1:
        rollout["temperature"] = temperature
    for key, neutral in (("top_p", 1), ("top_k", -1)):
        keys.only(f"A.rollout.{key}", neutral, "it would sample from another distribution than the one that is trained")

    tasks = keys.take("data.train_batch_size", 1024, "train.tasks_per_step")
    per_update = keys.take(key := "A.actor.ppo_mini_batch_size", 256, "train.updates_per_step")
    if per_update < 1 or tasks % min(per_update, tasks or 1):
        keys.lacking(f"it does not divide the {tasks} prompts of a step, and strop's updates are of one size", key)
    train = {"tasks_per_step": tasks, "updates_per_step": math.ceil(tasks / max(per_update, 1))}
    if (epochs := keys.take("A.actor.ppo_epochs", 1, "train.epochs_per_step")) != 1:
        train["epochs_per_step"] = epochs
    train |= _schedule(keys, "A.actor.optim.", 1e-6, 30)
    made = {"model": _model(keys, launch, "A.model."), "data": data, **parts, "reward": reward}
    made |= {"algorithm": algorithm(keys, response), "rollout": rollout, "train": train}
    return made | _evaluation(keys, "eval" in data, samples=True)


def _supervised(keys: Keys, launch: Launch) -> dict[str, Any]:
    data = _files(keys, launch) | _fields(keys, messages_key="messages", tools_key="tools", image_key="images")
    pairs = [*keys.under("data.prompt_"), *keys.under("data.response_")]
    keys.lacking("strop's SFT reads whole conversations: put prompt and response into a column `messages`", *pairs)
    data |= _fields(keys, enable_thinking_key="enable_thinking")
    train = {"tasks_per_step": keys.take("data.train_batch_size", 256, "train.tasks_per_step")}
    made = {"model": _model(keys, launch, "model."), "data": data, "algorithm": "sft"}
    made["rollout"] = {"max_context_tokens": keys.take("data.max_length", 1024, "rollout.max_context_tokens")}
    return (
        made | {"train": train | _schedule(keys, "optim.", 1e-3, 4)} | _evaluation(keys, "eval" in data, samples=False)
    )


def _model(keys: Keys, launch: Launch, home: str) -> Any:
    if not (path := keys.take(keys.first(f"{home}path", f"{home}partial_pretrain"), None, "model")):
        raise InputError("no model is given: its key is actor_rollout_ref.model.path, or for SFT model.path")
    is_on_the_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(path)) and not located(launch, path).exists()
    path = path if is_on_the_hub else located(launch, path)
    rank = keys.take(keys.first(f"{home}lora_rank", f"{home}lora.rank"), 0, "model.lora.rank")
    if not rank:
        keys.idle(
            "LoRA is off", *(key for key in keys.under(f"{home}lora") if "adapter" not in key), f"{home}target_modules"
        )
        return path
    lora = {
        "rank": rank,
        "alpha": keys.take(
            keys.first(f"{home}lora_alpha", f"{home}lora.alpha"),
            16 if f"{home}lora_rank" in keys else 32,
            "model.lora.alpha",
        ),
    }
    if (targets := keys.take(f"{home}target_modules", "all-linear", "model.lora.targets")) != "all-linear":
        lora["targets"] = listed(targets)
    return {"path": path, "lora": lora}


def _files(keys: Keys, launch: Launch) -> dict[str, Any]:
    found = {}
    for split, key in (("train", "data.train_files"), ("eval", "data.val_files")):
        if paths := [located(launch, each) for each in listed(keys.take(key, None, f"data.{split}") or None)]:
            found[split] = paths if len(paths) > 1 else paths[0]
    if "train" not in found:
        raise InputError("no data is given: its key is data.train_files")
    return found


def _fields(keys: Keys, **defaults: str) -> dict[str, str]:
    names = {key: {"image_key": "images", "enable_thinking_key": "thinking"}.get(key, key[:-4]) for key in defaults}
    given = {key: keys.take(f"data.{key}", defaults[key], f"data.{names[key]}_field") for key in defaults}
    return {f"{names[key]}_field": field for key, field in given.items() if field != defaults[key]}


def _schedule(keys: Keys, home: str, rate: float, epochs: int) -> dict[str, Any]:
    own = {"learning_rate": keys.take(f"{home}lr", rate, "train.learning_rate")}
    own["weight_decay"] = keys.take(f"{home}weight_decay", 0.01, "train.weight_decay")
    if steps := keys.take("trainer.total_training_steps", 0, "train.steps"):
        keys.idle("the steps are given", "trainer.total_epochs")
    own |= {"steps": steps} if steps else {"epochs": keys.take("trainer.total_epochs", epochs, "train.epochs")}
    warmup = keys.take(f"{home}lr_warmup_steps", -1, "train.warmup_steps")
    if warmup <= 0 and (share := keys.take(key := f"{home}lr_warmup_steps_ratio", 0.0, "train.warmup_steps")):
        warmup = int(share * steps)
        if not steps:
            keys.lacking("it needs the number of steps: add trainer.total_training_steps", key)
    keys.idle("the steps are given", f"{home}lr_warmup_steps_ratio")
    own |= {"warmup_steps": warmup} if warmup > 0 else {}
    names = {
        "schedule": (f"{home}lr_scheduler_type", f"{home}warmup_style", f"{home}lr_decay_style", f"{home}lr_scheduler"),
        "betas": (f"{home}betas",),
        "max_grad_norm": ("A.actor.grad_clip", f"{home}clip_grad"),
    }
    for name, theirs in names.items():
        if (value := keys.take(keys.first(*theirs), None, f"train.{name}")) not in (None, "constant", 1):
            own[name] = value
    if (every := keys.take("trainer.save_freq", None, "train.checkpoint_every_steps")) not in (None, -1, 0):
        if isinstance(every, int):
            own["checkpoint_every_steps"] = every
        else:
            keys.lacking("checkpoints come by steps", "trainer.save_freq", matters=False)
    kept = keys.first("trainer.max_actor_ckpt_to_keep", "trainer.max_ckpt_to_keep")
    return own | ({"keep_checkpoints": count} if (count := keys.take(kept, 0, "train.keep_checkpoints")) else {})


def _evaluation(keys: Keys, has_rows: bool, samples: bool) -> dict[str, Any]:
    home, own = "A.rollout.val_kwargs.", {}
    if not has_rows:
        keys.idle("there is nothing to evaluate on", "trainer.test_freq", *keys.under(home))
        return {}
    if isinstance(every := keys.take("trainer.test_freq", None, "eval.every_steps"), int) and every > 0:
        own["every_steps"] = every
    if samples:
        own["temperature"] = keys.take(f"{home}temperature", 0, "eval.temperature")
        keys.idle("the temperature decides", f"{home}do_sample")
        for key, name, neutral in (("n", "samples_per_task", 1), ("top_p", "top_p", 1), ("top_k", "top_k", -1)):
            own |= {name: value} if (value := keys.take(home + key, neutral, f"eval.{name}")) != neutral else {}
    return {"eval": own} if own else {}


def _records(keys: Keys, launch: Launch) -> dict[str, Any]:
    """A name that only running would tell, such as one with the date, is no reason to fail."""

    def name(key: str, default: str | None, to: str) -> Any:
        if keys.is_known(key):
            return keys.take(key, default, to)
        keys.lacking("only running the script would tell it, so the default is used", key, matters=False)
        return default

    project = str(name("trainer.project_name", "verl_examples", "trackers.project and output"))
    usual = f"checkpoints/{project}/{name('trainer.experiment_name', 'gsm8k', 'output')}"
    # Beside verl's own folder, which may hold its checkpoints.
    made: dict[str, Any] = {"output": located(launch, f"{name('trainer.default_local_dir', usual, 'output')}-strop")}
    loggers = listed(name("trainer.logger", None, "trackers") or ["console", "wandb"])
    if others := sorted(set(map(str, loggers)) - {*_TRACKERS, "console", "file"}):
        keys.lacking(f"strop has no tracker {others[0]}", "trainer.logger", matters=False)
    trackers = [
        {"use": each, "names": "verl"} | ({} if each == "tensorboard" else {"project": project})
        for each in loggers
        if each in _TRACKERS
    ]
    return ({"trackers": trackers} if trackers else {}) | made
