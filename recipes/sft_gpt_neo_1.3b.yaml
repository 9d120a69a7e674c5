# SFT before DPO on one GPU. It holds out the same prompts as the DPO recipe. Not yet run on a GPU.
#   accelerate launch -m trl_cgao sft --config recipes/sft_gpt_neo_1.3b.yaml
model_name_or_path: EleutherAI/gpt-neo-1.3B
output_dir: runs/sft-gpt-neo-1.3b

data: [hh-rlhf/helpful-base, hh-rlhf/harmless-base, webgpt]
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
logging_steps: 50
eval_strategy: epoch
save_steps: 500
save_total_limit: 2
