"""Replacements for the tools and the interaction that verl 0.7 ships.

Its sandbox, search and MCP tools run on strop's built-in tools, while the model still sees the schemas of the user's
configuration. Its GSM8K tool and interaction are written anew.
"""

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

_MAX_QUERIES = 32


@dataclass(frozen=True)
class StockTool:
    """One of verl's own tools, run on a built-in tool of strop's."""

    provider: Provider
    """The built-in tool."""
    schemas: list[dict[str, Any]]
    """What the model is shown."""
    call: Callable[[Caller, str, dict[str, Any]], Awaitable[Observation]]
    """Takes the built-in tool's caller and a call under verl's schema, and translates the call and its result."""


def stock_tools(entry: dict[str, Any], file: Path, context: Context) -> list[StockTool]:
    """Return what replaces an entry of a tool configuration, which is nothing unless the entry needs a service."""
    config = entry.get("config") or {}
    class_name = entry["class_name"]

    def built_in(**settings: Any) -> Provider:
        return providers_for(tool_settings(settings), context)[0]

    try:
        if class_name == "verl.tools.sandbox_fusion_tools.SandboxFusionTool":
            python = built_in(
                use="python",
                timeout_s=config.get("default_timeout", 30),
                max_memory_mb=config.get("memory_limit_mb", 1024),
            )
            return [StockTool(python, [entry["tool_schema"]], _run_code)]
        if class_name == "verl.tools.search_tool.SearchTool":
            search = built_in(
                use="search",
                url=config["retrieval_service_url"],
                top_k=config.get("topk", 3),
                timeout_s=config.get("timeout", 30),
                max_output_chars=10**6,  # the result is cut later, as verl cuts it
            )
            return [StockTool(search, [entry["tool_schema"]], _search)]
        if config.get("type") == "mcp":
            selected = entry["mcp"].get("tool_selected_list")
            tools = []
            for server in _mcp_servers(entry["mcp"], file):
                provider = built_in(use="mcp", timeout_s=config.get("timeout", 30), **server)
                schemas = [schema for name, schema in provider.schemas.items() if not selected or name in selected]
                tools.append(StockTool(provider, schemas, _pass_on))
            return tools
    except KeyError as error:
        raise InputError(f"{file}: {class_name} needs the key {error}") from None
    except pydantic.ValidationError as error:
        raise InputError(f"{file}: {class_name}: {error.errors()[0]['msg']}") from None
    return []


def _mcp_servers(settings: dict[str, Any], file: Path) -> list[dict[str, Any]]:
    """Return the settings of the tool `mcp` for each server in verl's JSON file of them."""
    candidates = [root / settings["mcp_servers_config_path"] for root in (Path.cwd(), *file.parents)]
    servers_file = next(filter(Path.is_file, candidates), candidates[0])
    servers = read_yaml(servers_file)["mcpServers"]
    for name, server in servers.items():
        if server.get("auth_token") or server.get("env"):
            raise InputError(
                f"{file}: the MCP server {name} has secrets. Use the tool `mcp`, which names their variables."
            )
    return [
        {"url": server["url"]} if "url" in server else {"command": [server["command"], *server.get("args", ())]}
        for server in servers.values()
    ]


async def _pass_on(call: Caller, name: str, arguments: dict[str, Any]) -> Observation:
    return await call(name, arguments)


async def _run_code(call: Caller, name: str, arguments: dict[str, Any]) -> Observation:
    return await call("python", {"code": str(arguments.get("code", ""))})


async def _search(call: Caller, name: str, arguments: dict[str, Any]) -> Observation:
    queries = listed(arguments.get("query_list"))
    if not queries:
        return Observation("Error: query_list needs at least one query", status="malformed")
    results = [await call("search", {"query": str(query)}) for query in queries[:_MAX_QUERIES]]
    for result in results:
        if result.status != "ok":
            return result
    text = "\n---\n".join(_in_verls_layout(result.text) for result in results)
    return Observation(json.dumps({"result": text}, ensure_ascii=False))


def _in_verls_layout(hits: str) -> str:
    """Give each document's title a line of its own, and put an empty line between documents."""
    return re.sub(r"(?m)(^|\n)Doc (\d+)\(Title: (.*?)\) ", r"\1\1Doc \2 (Title: \3)\n", hits)


class _Gsm8kTool(BaseTool):
    """Tells the policy whether an answer is right."""

    async def create(self, instance_id: str | None = None, **kwargs: Any) -> tuple[Any, ToolResponse]:
        return kwargs["create_kwargs"].get("ground_truth"), ToolResponse()  # the gold answer serves as instance id

    async def execute(self, gold: Any, parameters: dict[str, Any], **kwargs: Any) -> tuple[ToolResponse, float, Any]:
        answer = str(parameters.get("answer", ""))
        reward = scores.gsm8k(answer, gold, "flexible")
        return ToolResponse(text=f"Current parsed {answer=} {reward=}"), 0.0 if reward else -0.05, {}


class _Gsm8kInteraction(BaseInteraction):
    """Asks the policy to try again until its answer is right."""

    async def generate_response(self, instance_id: str, messages: list[Any], **kwargs: Any) -> tuple[Any, ...]:
        reward = scores.gsm8k(messages[-1]["content"], kwargs.get("ground_truth"))
        return bool(reward), "That is not the right answer. Check your reasoning, and answer again.", reward, {}


CLASSES: dict[str, type] = {
    "verl.tools.gsm8k_tool.Gsm8kTool": _Gsm8kTool,
    "verl.interactions.gsm8k_interaction.Gsm8kInteraction": _Gsm8kInteraction,
}
"""The classes that are written anew, by the `class_name` that a configuration gives."""
