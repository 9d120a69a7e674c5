# DPO for three stakeholders on T5-Base, with the paper's learning rate and batch size.
#   accelerate launch -m trl_cgao dpo --config recipes/dpo_t5_base.yaml
# Only one step has been run (see docs/performance.md), so there are no figures to expect.
model_name_or_path: google-t5/t5-base
output_dir: runs/dpo-t5-base

data:
  - {source: hh-rlhf/helpful-base, stakeholder: helpful}
  - {source: hh-rlhf/harmless-base, stakeholder: harmless}
  - {source: webgpt, stakeholder: webgpt}
validation_fraction: 0.01
test_fraction: 0.03
max_length: 512

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: [q, v]

learning_rate: 1.0e-4
per_device_train_batch_size: 8
gradient_accumulation_steps: 4
num_train_epochs: 1
activation_checkpointing: false
logging_steps: 50
eval_strategy: steps
eval_steps: 500
save_steps: 500
save_total_limit: 2
