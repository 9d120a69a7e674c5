# DPO for three stakeholders, sized for two CPU cores.
#   accelerate launch -m trl_cgao dpo --config recipes/dpo_gpt_neo_125m_cpu.yaml
# Expect about 145 steps, of about 4 seconds each where the CPU has bfloat16, and up to 4.5 GB of memory.
# `helpful` and `harmless` are almost exactly opposed, so with this few pairs their gains are too small to measure.
model_name_or_path: EleutherAI/gpt-neo-125m
output_dir: runs/dpo-gpt-neo-125m

# Each source's published splits are merged, sampled down to `max_rows`, and split again by prompt.
data:
  - {source: hh-rlhf/helpful-base, stakeholder: helpful, split: all, max_rows: 1200}
  - {source: hh-rlhf/harmless-base, stakeholder: harmless, split: all, max_rows: 1200}
  - {source: webgpt, stakeholder: webgpt, max_rows: 900}
stakeholders: {helpful: 1, harmless: 1, webgpt: 1}
validation_fraction: 0.1
test_fraction: 0.2
max_length: 256

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: [q_proj, v_proj]

use_muon: true
learning_rate: 5.0e-4
per_device_train_batch_size: 16
num_train_epochs: 1
activation_checkpointing: false
logging_steps: 20
save_steps: 50
save_total_limit: 2
