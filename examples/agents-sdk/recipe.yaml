# The calculator task, played by an agent on the OpenAI Agents SDK. It needs `pip install openai-agents`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {use: "strop.recipes.calculator:problems", args: {count: 1200}}
  eval: {use: "strop.recipes.calculator:problems", args: {count: 120, held_out: true}}
  examples:
    - {role: user, content: "A farm has 52 hens and buys 37 more. How many hens does it have?"}
    - {role: assistant, content: "<calculator>52 + 37</calculator><result>89</result>\nThe answer is 89."}
agent: agent.py:agent
tool_format: tags  # SmolLM2's chat template knows nothing of tools
reward: math
rollout: {samples_per_task: 8, max_turns: 2, max_tokens_per_turn: 24}
train: {steps: 12, tasks_per_step: 6, learning_rate: 3e-5}
