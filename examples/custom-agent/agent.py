"""An agent is an async function of the task's row and the policy. strop records every turn that it asks for."""

CHECK = "Check your answer. Then reply with the right number only."


async def agent(task, policy):
    messages = list(policy.prompt)  # the row's prompt, as OpenAI-style messages
    draft = await policy.chat(messages)
    messages += [draft, {"role": "user", "content": CHECK}]
    await policy.chat(messages)  # the last turn is the episode's reply, which the reward reads
