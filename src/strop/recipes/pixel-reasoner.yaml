# Questions on the details of large images, with a bonus that keeps a group zooming.
# It follows VerlTool's Pixel Reasoner run, without its videos, and from a model that knows tools as it is.
model: {path: Qwen/Qwen3-VL-8B-Instruct, vision: {frozen: true, processor: {max_pixels: 4194304}}}
data:
  train: {use: "strop.recipes.pixel_reasoner:questions", args: {folder: pixel_reasoner_data}}
  eval: {use: "strop.recipes.pixel_reasoner:questions", args: {folder: pixel_reasoner_data, held_out: true}}
  system_prompt: Zoom in where the details matter. Put the final answer in \boxed{}.
tools: [{use: zoom, padding: 0.1, grid: 1000}]
reward: [math, {use: "strop.recipes.pixel_reasoner:curiosity", per: group}]
rollout: {max_turns: 4, max_tokens_per_turn: 2048, max_context_tokens: 32768}
train: {steps: 100, tasks_per_step: 128}
