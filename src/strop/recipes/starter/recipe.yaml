# yaml-language-server: $schema=recipe.schema.json
# Check it with `strop check recipe.yaml`, then run `strop train recipe.yaml`.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
  examples:  # a small model needs to see a call once
    - {role: user, content: "How many hammers do we have?"}
    - {role: assistant, content: "<stock>hammers</stock><result>412</result>\nWe have 412."}
tools: [tools.py:stock]
tool_format: tags  # for a model whose chat template knows tools, remove this line and the examples
reward: reward.py:score
rollout: {samples_per_task: 8, max_turns: 2, max_tokens_per_turn: 24}
train: {steps: 10, tasks_per_step: 4, learning_rate: 2e-5}
eval: {samples_per_task: 4}
