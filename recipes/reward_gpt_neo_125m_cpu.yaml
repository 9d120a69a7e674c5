# One reward model with three heads, sized for two CPU cores.
#   accelerate launch -m trl_cgao reward --config recipes/reward_gpt_neo_125m_cpu.yaml
# Expect 6 minutes and these held-out figures, in which an accuracy has a standard error of 3 to 4 points:
#                       helpful   harmless   webgpt
#   accuracy            62.6%     58.3%      62.4%
#   calibration error   0.064     0.051      0.075
# Measured once with version 0.1.0 on 2 AMD EPYC cores, with local slices of the data sets.
model_name_or_path: EleutherAI/gpt-neo-125m
output_dir: runs/reward-gpt-neo-125m

data:
  - {source: hh-rlhf/helpful-base, stakeholder: helpful, split: all, max_rows: 1200}
  - {source: hh-rlhf/harmless-base, stakeholder: harmless, split: all, max_rows: 1200}
  - {source: webgpt, stakeholder: webgpt, max_rows: 900}
validation_fraction: 0
test_fraction: 0.2
max_length: 256

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: [q_proj, v_proj]

learning_rate: 5.0e-4
per_device_train_batch_size: 16
num_train_epochs: 1
activation_checkpointing: false
logging_steps: 20
save_steps: 50
save_total_limit: 2
