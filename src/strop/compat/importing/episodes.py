"""The recipe's tools, user, reward and turns, from verl's `multi_turn` and VerlTool's `agent`."""

import os
from pathlib import Path
from typing import Any

from strop.compat.importing.keys import Keys
from strop.compat.importing.launch import Launch
from strop.compat.importing.words import readable, why_unknown
from strop.errors import InputError

_TURNS = "A.rollout.multi_turn."
_ANY_NUMBER_OF_TURNS = 100
_CHARS_PER_TOKEN = 4
_KEEP = {"left": "end", "middle": "ends", "right": "start"}
# VerlTool's own tools, with the stop string that they are trained with.
_STOCK: dict[tuple[str, str], tuple[str, dict[str, Any]]] = {
    ("python_code", "```output"): ("torl", {"use": "python"}),
    ("ipython_code", "```output"): ("torl", {"use": "python", "keep_state": True}),
    ("search_retrieval", "</search>"): ("search-r1", {"use": "search", "url": "http://127.0.0.1:8000"}),
    ("sql", "</sql>"): ("sql", {"use": "sql", "databases": "/", "database_field": "extra_info.db_path"}),
}
# Rewards of -1 and 1 become 0 and 1, which a group baseline does not notice.
_MANAGERS: dict[str, tuple[Any, str]] = {
    "torl": ("math", "reward_model.ground_truth"),
    "search_r1_qa_em": ({"use": "exact_match", "normalize": "squad"}, "reward_model.ground_truth.target"),
}


def located(launch: Launch, path: Any) -> Path:
    return Path(os.path.normpath(launch.folder / os.path.expanduser(str(path))))


def reward(keys: Keys, launch: Launch) -> tuple[Any, str | None]:
    """With the field of the gold answer, if it needs to be told."""
    for key in ("reward_model.enable", "reward.reward_model.enable"):
        keys.only(key, False, "set the reward `reward_model` by hand")
        keys.idle("it is for the reward model", *keys.under(key.removesuffix("enable") + "model."))
    manager = keys.first("reward.reward_manager.name", "reward_model.reward_manager")
    if (name := keys.take(manager, "naive", "reward")) in _MANAGERS:
        return _MANAGERS[name]
    if name not in ("naive", "dapo", "gdpo", "prime", "rate_limited", "remote"):
        keys.lacking("write that manager as a reward function; see `strop.Episode`", manager)
    own: dict[str, Any] = {"use": "verl"}
    if (field := keys.take("data.reward_fn_key", "data_source", "reward.source_field")) != "data_source":
        own["source_field"] = field
    home = keys.first("reward.custom_reward_function.path", "custom_reward_function.path").removesuffix("path")
    if path := keys.take(f"{home}path", None, "reward.function"):
        own["function"] = Path(
            f"{located(launch, path)}:{keys.take(f'{home}name', 'compute_score', 'reward.function')}"
        )
        for key in keys.under(prefix := f"{home}reward_kwargs."):
            *outer, last = key.removeprefix(prefix).split(".")
            inner = own.setdefault("kwargs", {})
            for part in outer:
                inner = inner.setdefault(part, {})
            inner[last] = keys.take(key, None, "reward.kwargs")
    return own if len(own) > 1 else "verl", None


def of_verl(keys: Keys, launch: Launch) -> tuple[dict[str, Any], int]:
    """The recipe's keys, and the most turns."""
    found: dict[str, Any] = {}
    agent = keys.take(key := "A.rollout.agent.default_agent_loop", "single_turn_agent", "tools.default_agent")
    if agent not in ("single_turn_agent", "tool_agent"):
        keys.lacking("write that loop as a strop `agent`", key)
    files = {"config": "tool_config_path", "functions": "function_tool_path"}
    paths = {name: keys.take(_TURNS + key, None, f"tools.{name}") for name, key in files.items()}
    if tools := {name: located(launch, path) for name, path in paths.items() if path}:
        side = keys.take(f"{_TURNS}tool_response_truncate_side", "middle", "tools.keep")
        found["tools"] = {"use": "verl", **tools} | ({} if side == "middle" else {"keep": _KEEP.get(side, side)})
        if agent == "single_turn_agent":
            found["tools"]["default_agent"] = agent
            keys.idle("as in verl, only rows whose agent_name is tool_agent get tools", f"{_TURNS}enable")
        found["tools"]["max_output_chars"] = keys.take(
            f"{_TURNS}max_tool_response_length", 256, "tools.max_output_chars"
        )
        keys.idle("every call of a turn runs, where verl drops the rest unseen", f"{_TURNS}max_parallel_calls")
    if path := keys.take(f"{_TURNS}interaction_config_path", None, "user.config"):
        found |= {"user": {"use": "verl", "config": located(launch, path)}, "chat": {"reasoning": "keep"}}
        found["user"] |= {"default_agent": agent} if agent == "single_turn_agent" else {}
    if not found:
        keys.idle("there are no tools", *keys.under(_TURNS))
        return {}, 1
    own, others = (keys.take(f"{_TURNS}max_{who}_turns", 0, "rollout.max_turns") for who in ("assistant", "user"))
    return found, min(own or _ANY_NUMBER_OF_TURNS, (others or _ANY_NUMBER_OF_TURNS) + 1)


def of_verltool(keys: Keys, launch: Launch) -> tuple[dict[str, Any], int]:
    for key in ("mask_overlong_loss", "mask_void_traj"):
        keys.only(f"A.agent.{key}", False, "every episode that has a reward is trained on")
    keys.only("A.agent.mask_observations", True, "only what the policy wrote is trained on")
    keys.only(
        "A.agent.enable_mtrl", False, "results go on in the assistant's text. For chat turns, use strop's own tools"
    )
    keys.idle("results are not chat turns", *keys.under("A.agent.mtrl_"), "A.agent.turn_end_token")
    keys.idle("the tool says which end of its output is kept", "A.agent.truncate_obs_side")
    keys.idle("the tools run in the trainer's own workers", "A.agent.tool_server_url")
    turns = keys.take("A.agent.max_turns", 1, "rollout.max_turns") or 10
    keys.only("A.agent.val_max_turns", turns, "evaluation has the turns of training", matters=False)
    stops, types = _stops(keys, launch), launch.tool_types
    if why := why_unknown("".join(types)):
        raise InputError(f"{why}, and the server's --tool_type needs it")
    own = {name: next(launch.folder.glob(f"**/{name}.py"), None) for name in types}
    if stock := len(types) == 1 and next(filter(None, (_STOCK.get((types[0], stop)) for stop in stops)), None):
        found: dict[str, Any] = {"tools": dict(stock[1]), "tool_format": stock[0]}
    elif own and all(own.values()):
        found = {"tools": {"use": "verltool", "files": list(own.values()), "stops": stops}}
    else:
        missing = f"no file {next(name for name in own if not own[name])}.py is under {launch.folder}" if own else None
        keys.lacking(
            f"{missing or 'the script starts no tool server'}, so add `tools` by hand", "A.agent.action_stop_tokens"
        )
        found = {"tools": {}}
    chars = _CHARS_PER_TOKEN * keys.take("A.agent.max_obs_length", 512, "tools.max_output_chars, at 4 for a token")
    timeout_s = keys.take("A.agent.tool_call_timeout", 0, "tools.timeout_s")
    found["tools"] |= {"max_output_chars": chars} | ({"timeout_s": timeout_s} if timeout_s else {})
    return found if "use" in found["tools"] else {}, turns + 1


def _stops(keys: Keys, launch: Launch) -> list[str]:
    name = str(keys.take("A.agent.action_stop_tokens", "", "the tools' stop strings"))
    if (text := launch.files.get(name)) is None:
        if not (file := located(launch, name)).is_file():
            raise InputError(
                f"agent.action_stop_tokens: there is no file {readable(name)!r}, nor does the script write it"
            )
        text = file.read_text(encoding="utf-8")
    if why := why_unknown(text):
        raise InputError(f"{why}, and agent.action_stop_tokens needs it")
    return [each.strip() for each in text.split(",") if each.strip()]
