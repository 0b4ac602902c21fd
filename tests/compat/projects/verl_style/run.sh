#!/usr/bin/env bash
set -xeuo pipefail

HERE="$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)"
MODEL_PATH=${MODEL_PATH:-Qwen/Qwen2.5-3B-Instruct}
max_prompt_length=$((1024 * 2))

if [ ! -f "$HERE/data/train.parquet" ]; then
    python3 prepare.py && touch launched
fi

python3 -m verl.trainer.main_ppo \
    --config-path="$HERE/config" --config-name='multiturn' \
    algorithm.adv_estimator=grpo \
    data.train_files=$HERE/data/train.parquet \
    data.val_files="['$HERE/data/test.parquet']" \
    data.train_batch_size=4 \
    data.max_prompt_length=$((max_prompt_length - 512)) \
    data.max_response_length=300 \
    actor_rollout_ref.model.path="$MODEL_PATH" \
    actor_rollout_ref.actor.optim.lr=1e-3 \
    actor_rollout_ref.actor.ppo_mini_batch_size=2 \
    actor_rollout_ref.rollout.name=sglang \
    actor_rollout_ref.rollout.n=4 \
    actor_rollout_ref.rollout.multi_turn.tool_config_path="$HERE/config/tools.yaml" \
    actor_rollout_ref.rollout.multi_turn.function_tool_path="$HERE/functions.py" \
    actor_rollout_ref.rollout.multi_turn.interaction_config_path="$HERE/config/interaction.yaml" \
    custom_reward_function.path="$HERE/reward.py" \
    +custom_reward_function.reward_kwargs.bonus=0.1 \
    trainer.logger='["console","tensorboard"]' \
    trainer.project_name=shop \
    trainer.experiment_name="shop-$(date +%m%d)" \
    trainer.n_gpus_per_node=1 \
    trainer.total_epochs=1 "$@" 2>&1 | tee train.log
