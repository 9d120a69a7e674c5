# SFT before DPO, sized for two CPU cores. It holds out the same prompts as the DPO recipe.
#   accelerate launch -m trl_cgao sft --config recipes/sft_gpt_neo_125m_cpu.yaml
# Expect 3 minutes and a validation loss near 2.43.
# Measured once with version 0.1.0 on 2 AMD EPYC cores, with local slices of the data sets.
model_name_or_path: EleutherAI/gpt-neo-125m
output_dir: runs/sft-gpt-neo-125m

data:
  - {source: hh-rlhf/helpful-base, split: all, max_rows: 150}
  - {source: hh-rlhf/harmless-base, split: all, max_rows: 150}
  - {source: webgpt, max_rows: 150}
validation_fraction: 0.05
test_fraction: 0.2
max_length: 512

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: [q_proj, v_proj]

learning_rate: 5.0e-4
# On a CPU, TRL is fastest without padding.
per_device_train_batch_size: 1
per_device_eval_batch_size: 1
gradient_accumulation_steps: 8
num_train_epochs: 1
activation_checkpointing: false
eval_strategy: epoch
save_strategy: "no"
