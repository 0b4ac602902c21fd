model:
  path: /tmp/strop-release/model
  dtype: auto
  kernels: auto
  lora: null
  vision:
    frozen: false
    processor: {}
  router_replay: true
  rope_tokens: null
data:
  train:
  - use: /tmp/strop-release/rows.jsonl
    weight: null
    split: null
    subset: null
    args: null
    fields: null
    min_reward: null
    max_per_task: null
  eval:
  - use: /tmp/strop-release/rows.jsonl
    weight: null
    split: null
    subset: null
    args: null
    fields: null
    min_reward: null
    max_per_task: null
  prompt_field: prompt
  answer_field: answer
  tools_field: tools
  teacher_field: teacher
  messages_field: messages
  thinking_field: enable_thinking
  images_field: images
  system_prompt: null
  examples: []
  max_prompt_tokens: null
  overlong: error
tools:
- use: /tmp/strop-release/tool.py:peek
  timeout_s: 30.0
  max_concurrent: 32
  max_calls_per_s: null
  max_memory_mb: 4096
  in_process: false
  name: null
  max_output_chars: 10000
tool_format: tags
sandbox:
  use: bubblewrap
  url: null
  api_key_env: null
  read_only: []
  preload: []
  max_processes: 64
  max_disk_mb: 256
  max_workspaces: 256
  files_field: files
chat:
  template: null
  template_args: {}
  reasoning: template
reward:
- use: /tmp/strop-release/reward.py:letters
  timeout_s: 30.0
  max_concurrent: 8
  max_calls_per_s: null
  max_memory_mb: 4096
  in_process: false
  weight: 1.0
  per: episode
  timeout_score: 0.0
agent:
  use: tool_loop
  above_tokens: null
  command: null
  folder: null
  host: 127.0.0.1
  port: 0
  timeout_s: null
  max_concurrent: null
  in_process: false
  on_error: stop
  ignore: []
user: null
algorithm:
  use: grpo
  kl_weight: 0.01
rollout:
  samples_per_task: 4
  max_turns: 2
  max_tokens_per_turn: 4
  max_context_tokens: null
  max_response_tokens: null
  temperature: 1.0
  top_p: 1.0
  top_k: 0
  ignore_eos: false
  max_lag: 0
  max_outage_share: 0.25
train:
  steps: 2
  epochs: null
  tasks_per_step: 2
  updates_per_step: 1
  epochs_per_step: 1
  learning_rate: 0.01
  warmup_steps: 0
  schedule: constant
  weight_decay: 0.0
  betas:
  - 0.9
  - 0.999
  max_grad_norm: 1.0
  max_logprob_gap: null
  checkpoint_every_steps: 10
  keep_checkpoints: 1
eval:
  every_steps: null
  samples_per_task: 1
  temperature: null
  top_p: 1.0
  top_k: 0
  max_tasks: null
  pass_reward: 1.0
  endpoint: null
sampler:
  use: embedded
  cache_gb: null
  max_batch_tokens: null
  urls: []
  urls_file: null
  api_key_env: null
  command: null
  flags: ''
  sleeps: null
  router: null
  timeout_s: 600.0
learner:
  use: native
  options: {}
  micro_batch_tokens: null
  activation_checkpointing: auto
  shard_ranks: null
  max_context_ranks: 1
  offload: false
  bucket_mb: 256.0
scorers: []
cluster: null
trackers: []
device: cpu
output: /tmp/strop-release/full
seed: 0
