# The model learns to write a given number of words, by an algorithm of our own.
model: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  train: train.jsonl
  eval: test.jsonl
reward: reward.py:word_count
algorithm:
  advantage: algorithm.py:rank_advantage
  loss: algorithm.py:gentle_clip_loss
rollout: {samples_per_task: 8, max_turns: 1, max_tokens_per_turn: 24}
train:
  steps: 10
  tasks_per_step: 4
  updates_per_step: 2  # the ratio is 1 in a step's first update, so the clip needs a second
  learning_rate: 2e-5
