# The cold start: supervised training on demonstrations of the calculator. It is stored in runs/sft.
model: HuggingFaceTB/SmolLM2-135M-Instruct
algorithm: sft
data:
  train: demonstrations.py:conversations
# No tool is run here. These two lines are those of recipe.yaml, so that the model sees the same prompt in both.
tools: [calculator]
tool_format: tags
train: {steps: 12, tasks_per_step: 4, learning_rate: 2e-4}
