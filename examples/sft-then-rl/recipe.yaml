# RL on word problems with a calculator. After `strop sft sft.yaml`, add model=runs/sft to start from that run.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
tools: [calculator]
tool_format: tags  # SmolLM2's chat template knows nothing of tools
reward: math
rollout: {samples_per_task: 8, max_turns: 2, max_tokens_per_turn: 24}
train: {steps: 10, tasks_per_step: 4, learning_rate: 2e-5}
