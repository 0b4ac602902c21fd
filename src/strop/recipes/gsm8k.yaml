# RL on GSM8K with a calculator. After `strop sft gsm8k-sft`, add model=runs/gsm8k-sft.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: {use: openai/gsm8k, subset: main}
  eval: {use: openai/gsm8k, subset: main}
  prompt_field: question
tools: [calculator]
tool_format: tags
reward: math
rollout: {max_turns: 5, max_tokens_per_turn: 96}
train: {steps: 3, tasks_per_step: 6, learning_rate: 1e-5}
eval: {max_tasks: 50}
