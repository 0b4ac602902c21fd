# Counting discs in generated pictures. It learns on a laptop's CPU in minutes.
model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  # One small tile for each picture, where the model's default is 17 large ones.
  vision: {frozen: true, processor: {do_image_splitting: false, max_image_size: {longest_edge: 256}, image_seq_len: 16}}
data:
  train: {use: "strop.recipes.pictures:problems", args: {count: 400}}
  eval: {use: "strop.recipes.pictures:problems", args: {count: 100, held_out: true}}
reward: math
rollout: {max_turns: 1, max_tokens_per_turn: 6}
train: {steps: 20, tasks_per_step: 8, learning_rate: 1e-5}
