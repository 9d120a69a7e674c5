# Weights, gradients and optimizer sharded over the GPUs. For DPO and reward training.
#   accelerate launch --config_file recipes/accelerate/fsdp2.yaml --num_processes 4 -m trl_cgao dpo --config RECIPE
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  # So that the output is an ordinary adapter.
  fsdp_state_dict_type: FULL_STATE_DICT
mixed_precision: bf16
num_machines: 1
num_processes: 2
