# DPO for three stakeholders on one GPU, with the paper's learning rate and batch size. Not yet run on a GPU.
#   accelerate launch -m trl_cgao dpo --config recipes/dpo_gpt_neo_1.3b.yaml --model_name_or_path runs/sft-gpt-neo-1.3b
# Without `--model_name_or_path`, training starts from the pretrained model instead of the SFT adapter.
model_name_or_path: EleutherAI/gpt-neo-1.3B
output_dir: runs/dpo-gpt-neo-1.3b

data:
  - {source: hh-rlhf/helpful-base, stakeholder: helpful}
  - {source: hh-rlhf/harmless-base, stakeholder: harmless}
  - {source: webgpt, stakeholder: webgpt}
stakeholders: {helpful: 1, harmless: 1, webgpt: 1}
validation_fraction: 0.01
test_fraction: 0.03
max_length: 512

use_peft: true
lora_r: 16
lora_alpha: 32
lora_target_modules: [q_proj, v_proj]

learning_rate: 5.0e-5
per_device_train_batch_size: 16
per_device_eval_batch_size: 16
num_train_epochs: 1
warmup_steps: 100
activation_checkpointing: false
logging_steps: 50
eval_strategy: steps
eval_steps: 500
save_steps: 500
save_total_limit: 2
