# GRPO for three stakeholders, sized for two CPU cores. Run the SFT and reward recipes first.
#   accelerate launch -m trl_cgao grpo --config recipes/grpo_gpt_neo_125m_cpu.yaml
# Expect 7 minutes and these held-out gains, in standard deviations of the rewards that it trains on:
#                 helpful        harmless       webgpt
#   gain          +0.04 ± 0.09   +0.29 ± 0.10   +0.21 ± 0.08
#   mean weight   0.35           0.54           0.11
# Measured once with version 0.1.0 on 2 AMD EPYC cores, with local slices of the data sets.
model_name_or_path: runs/sft-gpt-neo-125m
reward_model: runs/reward-gpt-neo-125m
output_dir: runs/grpo-gpt-neo-125m
stakeholders: {helpful: 1, harmless: 1, webgpt: 1}

data:
  - {source: hh-rlhf/helpful-base, split: all, max_rows: 270}
  - {source: hh-rlhf/harmless-base, split: all, max_rows: 270}
  - {source: webgpt, max_rows: 270}
validation_fraction: 0
test_fraction: 0.2
max_prompt_length: 128

learning_rate: 3.0e-4
per_device_train_batch_size: 32
num_generations: 8
num_generations_eval: 1
max_steps: 40
max_completion_length: 48
temperature: 0.7
disable_dropout: true
per_device_eval_batch_size: 32
activation_checkpointing: false
logging_steps: 8
save_steps: 20
save_total_limit: 2
