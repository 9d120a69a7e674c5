# ZeRO stage 2: gradients and optimizer sharded over the GPUs. Needs `pip install deepspeed`.
#   accelerate launch --config_file recipes/accelerate/deepspeed.yaml --num_processes 4 -m trl_cgao dpo --config RECIPE
# For DPO, `--zero_stage 3` shards the weights too.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 2
  zero3_init_flag: false
  zero3_save_16bit_model: true
  gradient_accumulation_steps: auto
  gradient_clipping: auto
mixed_precision: bf16
num_machines: 1
num_processes: 2
