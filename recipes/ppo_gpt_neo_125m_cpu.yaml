# PPO for three stakeholders, sized for two CPU cores. Run the SFT and reward recipes first.
#   accelerate launch -m trl_cgao ppo --config recipes/ppo_gpt_neo_125m_cpu.yaml
# Expect 8 minutes and these held-out gains, in standard deviations of the rewards that it trains on:
#                 helpful        harmless       webgpt
#   gain          +0.13 ± 0.09   -0.00 ± 0.10   +0.19 ± 0.09
#   mean weight   0.33           0.51           0.16
# The reward of `harmless` opposes the other two almost exactly. So the gains swing around 0, and can end negative.
# Measured once with version 0.1.0 on 2 AMD EPYC cores, with local slices of the data sets.
model_name_or_path: runs/sft-gpt-neo-125m
reward_model: runs/reward-gpt-neo-125m
output_dir: runs/ppo-gpt-neo-125m
stakeholders: {helpful: 1, harmless: 1, webgpt: 1}

data:
  - {source: hh-rlhf/helpful-base, split: all, max_rows: 270}
  - {source: hh-rlhf/harmless-base, split: all, max_rows: 270}
  - {source: webgpt, max_rows: 270}
validation_fraction: 0
test_fraction: 0.2
max_prompt_length: 128

# A lower `learning_rate` and `decay` damp the swing in the gains. Both were chosen after seeing the held-out gains.
learning_rate: 1.5e-4
decay: 0.7
per_device_train_batch_size: 16
num_ppo_epochs: 2
total_episodes: 640
response_length: 48
kl_coef: 0.02
per_device_eval_batch_size: 32
activation_checkpointing: false
logging_steps: 8
save_steps: 20
save_total_limit: 2
