# PPO for three stakeholders on one GPU. Run the SFT and reward recipes first.
# Not yet run on a GPU, so there are no figures to expect.
#   accelerate launch -m trl_cgao ppo --config recipes/ppo_gpt_neo_1.3b.yaml
model_name_or_path: runs/sft-gpt-neo-1.3b
reward_model: runs/reward-gpt-neo-1.3b
output_dir: runs/ppo-gpt-neo-1.3b
stakeholders: {helpful: 1, harmless: 1, webgpt: 1}

data: [hh-rlhf/helpful-base, hh-rlhf/harmless-base, webgpt]
validation_fraction: 0.003
test_fraction: 0.03
max_prompt_length: 384

learning_rate: 5.0e-5
per_device_train_batch_size: 16
total_episodes: 50000
response_length: 128
kl_coef: 0.05
per_device_eval_batch_size: 16
logging_steps: 20
eval_strategy: steps
eval_steps: 200
save_steps: 200
save_total_limit: 2
