"""Agents as people write them, on real SDKs. Each has one tool, and knows only a URL and a key."""

import json

import anthropic
import openai
from agents import Agent, OpenAIChatCompletionsModel, OpenAIResponsesModel, RunConfig, Runner, function_tool
from langchain_openai import ChatOpenAI
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langsmith import tracing_context

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "year": {"type": "integer"}}}
LOOKUP = {"name": "lookup", "description": "Return a city's population.", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": LOOKUP}]


def lookup(city: str, year: int) -> str:
    """Return a city's population."""
    if not city:
        raise ValueError("which city?")
    return f"{len(city)}{year}"


def client_of(policy, sdk=openai.AsyncOpenAI):
    return sdk(base_url=policy.base_url, api_key=policy.api_key, max_retries=0)


async def chat_completions(policy, stream):
    async with client_of(policy) as client:
        messages = list(policy.prompt)
        while True:
            if stream:
                async with client.chat.completions.stream(model="gpt", messages=messages, tools=TOOLS) as events:
                    completion = await events.get_final_completion()
            else:
                completion = await client.chat.completions.create(model="gpt", messages=messages, tools=TOOLS)
            messages.append(message := completion.choices[0].message)
            if not message.tool_calls:
                return message.content
            for call in reversed(message.tool_calls):
                result = lookup(**json.loads(call.function.arguments))
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


async def responses(policy, stream):
    """It leaves the history to the server."""
    async with client_of(policy) as client:
        request = {"model": "gpt", "tools": [{"type": "function", **LOOKUP}], "input": policy.prompt[-1]["content"]}
        while True:
            if stream:
                async with client.responses.stream(**request) as events:
                    response = await events.get_final_response()
            else:
                response = await client.responses.create(**request)
            if not (calls := [item for item in response.output if item.type == "function_call"]):
                return response.output_text
            results = {call.call_id: lookup(**json.loads(call.arguments)) for call in calls}
            items = [{"type": "function_call_output", "call_id": id, "output": text} for id, text in results.items()]
            request |= {"input": items, "previous_response_id": response.id}


async def messages(policy, stream):
    async with client_of(policy, anthropic.AsyncAnthropic) as client:
        tools = [{"name": "lookup", "description": LOOKUP["description"], "input_schema": SCHEMA}]
        request = {"model": "claude", "max_tokens": 1024, "tools": tools, "messages": list(policy.prompt)}
        while True:
            if stream:
                async with client.messages.stream(**request) as events:
                    message = await events.get_final_message()
            else:
                message = await client.messages.create(**request)
            if message.stop_reason != "tool_use":
                return message.content[-1].text
            calls = [block for block in message.content if block.type == "tool_use"]
            results = [
                {"type": "tool_result", "tool_use_id": each.id, "content": lookup(**each.input)} for each in calls
            ]
            request["messages"] += [
                {"role": "assistant", "content": message.content},
                {"role": "user", "content": results},
            ]


async def agents_sdk(policy, stream, api=OpenAIResponsesModel):
    async with client_of(policy) as client:
        agent = Agent(
            name="Geographer", instructions="Be exact.", tools=[function_tool(lookup)], model=api("gpt", client)
        )
        config = RunConfig(tracing_disabled=True)
        if not stream:
            return (await Runner.run(agent, policy.prompt, run_config=config)).final_output
        result = Runner.run_streamed(agent, policy.prompt, run_config=config)
        async for _ in result.stream_events():
            pass
        return result.final_output


async def agents_sdk_on_chat(policy, stream):
    return await agents_sdk(policy, stream, OpenAIChatCompletionsModel)


async def langgraph(policy, stream):
    async with openai.DefaultAsyncHttpxClient() as http:
        model = ChatOpenAI(
            model="gpt", base_url=policy.base_url, api_key=policy.api_key, streaming=stream, http_async_client=http
        ).bind_tools([lookup])

        async def think(state):
            return {"messages": [await model.ainvoke(state["messages"])]}

        graph = StateGraph(MessagesState).add_node(think).add_node("tools", ToolNode([lookup], handle_tool_errors=True))
        graph.add_edge(START, "think").add_conditional_edges("think", tools_condition).add_edge("tools", "think")
        with tracing_context(enabled=False):
            return (await graph.compile().ainvoke({"messages": policy.prompt}))["messages"][-1].content


ALL = [chat_completions, responses, messages, agents_sdk, agents_sdk_on_chat, langgraph]
