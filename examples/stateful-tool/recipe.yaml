# The model fills a shopping basket, and reports its total.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl  # the model sees a row's `prompt`; the tool and the reward get the whole row
  eval: test.jsonl
  examples:  # a small model needs to see the calls once
    - {role: user, content: "Buy salt and honey. What is the total?"}
    - role: assistant
      content: "<add>salt</add><result>Total: 3</result>\n<add>honey</add><result>Total: 11</result>\nThe total is 11."
tools: [tools.py:Basket]
tool_format: tags  # SmolLM2's chat template knows nothing of tools
reward: reward.py:score
rollout:
  samples_per_task: 8
  max_turns: 3  # two calls and the answer
  max_tokens_per_turn: 16
train: {steps: 10, tasks_per_step: 4, learning_rate: 2e-5}
