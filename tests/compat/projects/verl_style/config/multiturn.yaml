hydra:
  searchpath: [file://verl/trainer/config]
defaults: [ppo_trainer, _self_]
data: {return_raw_chat: true, max_prompt_length: 64}
actor_rollout_ref:
  rollout:
    multi_turn: {enable: true, max_assistant_turns: 4}
