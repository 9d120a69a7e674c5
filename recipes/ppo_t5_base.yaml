# PPO for three stakeholders on T5-Base, with the paper's learning rate and batch size. Run the reward recipe first.
#   accelerate launch -m trl_cgao ppo --config recipes/ppo_t5_base.yaml
# Only one step has been run (see docs/performance.md), so there are no figures to expect.
# T5-Base was not trained to chat, and TRL has no SFT for it. For sensible replies, start from a chat-tuned T5.
model_name_or_path: google-t5/t5-base
reward_model: runs/reward-t5-base
output_dir: runs/ppo-t5-base

data: [hh-rlhf/helpful-base, hh-rlhf/harmless-base, webgpt]
validation_fraction: 0.003
test_fraction: 0.03
max_prompt_length: 384

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: [q, v]

learning_rate: 1.0e-4
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
total_episodes: 50000
response_length: 64
activation_checkpointing: false
logging_steps: 20
eval_strategy: steps
eval_steps: 200
save_steps: 200
save_total_limit: 2
