# A whole copy of the model on each GPU. The fastest choice whenever the model fits, as GPT-Neo-1.3B with LoRA does.
#   accelerate launch --config_file recipes/accelerate/ddp.yaml --num_processes 4 -m trl_cgao dpo --config RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 2
