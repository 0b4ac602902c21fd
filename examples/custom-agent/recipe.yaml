# The model answers a sum, and is then asked to check its answer.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
agent: agent.py:agent
reward: math  # compares the last number of the last turn with the row's `answer`
rollout:
  samples_per_task: 8
  max_turns: 2  # an agent that asks for more turns is stopped
  max_tokens_per_turn: 24
train: {steps: 10, tasks_per_step: 4, learning_rate: 2e-5}
