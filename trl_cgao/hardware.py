"""What the machine at hand can do."""

import ctypes
import os
import platform

import torch

# By default glibc maps each large tensor afresh, and the page faults cost a tenth of a step. These are
# M_TRIM_THRESHOLD, M_MMAP_THRESHOLD and M_MXFAST, whose small free chunks would keep large ones apart.
_MALLOC_OPTIONS = {-1: 1 << 30, -3: 1 << 30, 1: 0}


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def has_fast_bfloat16(use_cpu: bool) -> bool:
    """Whether bfloat16 runs in hardware. Emulated, it is many times slower than float32."""
    if use_cpu:
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)


def has_varlen_kernel(device: torch.device) -> bool:
    """Whether FlashAttention can take sequences of many lengths in one call."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return (
        is_nvidia
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def tune_cpu() -> None:
    """For a process that runs its models on the CPU."""
    _reclaim_cores()
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def _reclaim_cores() -> None:
    """`accelerate launch` limits even a lone process to one thread, which suits only training on an accelerator."""
    launched_alone = "ACCELERATE_DYNAMO_BACKEND" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) == 1
    if launched_alone and torch.get_num_threads() == 1:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(min(allowed, torch.cpu.get_capabilities()["num_physical_cores"]))
