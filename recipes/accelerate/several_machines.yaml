# DDP on 2 machines with 8 GPUs each. `output_dir` must be on a disk that they share. On each, with its own RANK:
#   accelerate launch --config_file recipes/accelerate/several_machines.yaml \
#     --machine_rank RANK --main_process_ip ADDRESS_OF_RANK_0 -m trl_cgao dpo --config RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 2
num_processes: 16
rdzv_backend: static
main_process_port: 29500
