"""The tools and the interaction that verl 0.7 ships. Those that need a service run as ours, under their own schemas."""

import json
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pydantic

from strop.compat import scores
from strop.compat.configs import read_yaml
from strop.compat.stand_ins import BaseInteraction, BaseTool, ToolResponse
from strop.errors import InputError
from strop.settings import listed
from strop.tools.built_in import providers_for, tool_settings
from strop.tools.provider import Caller, Context, Provider
from strop.tools.result import Observation


@dataclass(frozen=True)
class Mapped:
    provider: Provider
    schemas: list[dict[str, Any]]
    call: Callable[[Caller, str, dict[str, Any]], Awaitable[Observation]]


def mapped(entry: dict[str, Any], file: Path, context: Context) -> list[Mapped]:
    """None, if it is no such tool."""
    config, name = entry.get("config") or {}, entry["class_name"]

    def ours(**settings: Any) -> Provider:
        return providers_for(tool_settings(settings), context)[0]

    try:
        if name == "verl.tools.sandbox_fusion_tools.SandboxFusionTool":
            limits = {
                "timeout_s": config.get("default_timeout", 30),
                "max_memory_mb": config.get("memory_limit_mb", 1024),
            }
            return [Mapped(ours(use="python", **limits), [entry["tool_schema"]], _run_code)]
        if name == "verl.tools.search_tool.SearchTool":
            settings = {"url": config["retrieval_service_url"], "top_k": config.get("topk", 3)}
            search = ours(use="search", timeout_s=config.get("timeout", 30), max_output_chars=10**6, **settings)
            return [Mapped(search, [entry["tool_schema"]], _search)]
        if config.get("type") == "mcp":
            servers, only = _mcp_servers(entry["mcp"], file), entry["mcp"].get("tool_selected_list")
            made = [ours(use="mcp", timeout_s=config.get("timeout", 30), **each) for each in servers]
            return [Mapped(each, [s for n, s in each.schemas.items() if not only or n in only], _same) for each in made]
    except KeyError as error:
        raise InputError(f"{file}: {name} needs the key {error}") from None
    except pydantic.ValidationError as error:
        raise InputError(f"{file}: {name}: {error.errors()[0]['msg']}") from None
    return []


def _mcp_servers(settings: dict[str, Any], file: Path) -> list[dict[str, Any]]:
    places = [root / settings["mcp_servers_config_path"] for root in (Path.cwd(), *file.parents)]
    servers = read_yaml(next(filter(Path.is_file, places), places[0]))["mcpServers"]
    if names := [name for name, server in servers.items() if server.get("auth_token") or server.get("env")]:
        raise InputError(
            f"{file}: the MCP server {names[0]} has secrets. Use the tool `mcp`, which names their variables."
        )
    return [
        {"url": each["url"]} if "url" in each else {"command": [each["command"], *each.get("args", ())]}
        for each in servers.values()
    ]


async def _same(call: Caller, name: str, arguments: dict[str, Any]) -> Observation:
    return await call(name, arguments)


async def _run_code(call: Caller, name: str, arguments: dict[str, Any]) -> Observation:
    return await call("python", {"code": str(arguments.get("code", ""))})


async def _search(call: Caller, name: str, arguments: dict[str, Any]) -> Observation:
    if not (queries := listed(arguments.get("query_list"))):
        return Observation("Error: query_list needs at least one query", status="malformed")
    results = [await call("search", {"query": str(query)}) for query in queries[:32]]
    if failed := [each for each in results if each.status != "ok"]:
        return failed[0]
    shown = (
        re.sub(r"(?m)(^|\n)Doc (\d+)\(Title: (.*?)\) ", r"\1\1Doc \2 (Title: \3)\n", each.text) for each in results
    )
    return Observation(json.dumps({"result": "\n---\n".join(shown)}, ensure_ascii=False))


class _Gsm8kTool(BaseTool):
    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[Any, ToolResponse]:
        return kwargs["create_kwargs"].get("ground_truth"), ToolResponse()  # the gold answer is all of its state

    async def execute(self, gold: Any, parameters: dict[str, Any], **kwargs: Any) -> tuple[ToolResponse, float, Any]:
        answer = str(parameters.get("answer", ""))
        reward = scores.gsm8k(answer, gold, "flexible")
        return ToolResponse(text=f"Current parsed {answer=} {reward=}"), 0.0 if reward else -0.05, {}


class _Gsm8kInteraction(BaseInteraction):
    async def generate_response(self, instance_id: str, messages: list[Any], **kwargs: Any) -> tuple[Any, ...]:
        reward = scores.gsm8k(messages[-1]["content"], kwargs.get("ground_truth"))
        return bool(reward), "That is not the right answer. Check your reasoning, and answer again.", reward, {}


CLASSES: dict[str, type] = {
    "verl.tools.gsm8k_tool.Gsm8kTool": _Gsm8kTool,
    "verl.interactions.gsm8k_interaction.Gsm8kInteraction": _Gsm8kInteraction,
}
