"""Finds out what the hardware supports, and tunes a process for training on the CPU."""

import ctypes
import os
import platform

import torch

# By default glibc asks the kernel for each large tensor's memory, and the page faults cost a tenth of a step.
# Raising M_TRIM_THRESHOLD (-1) and M_MMAP_THRESHOLD (-3) makes it reuse freed memory. M_MXFAST (1) is set to 0, because
# the small free chunks that it keeps would stop large ones from merging.
_MALLOC_OPTIONS = {-1: 1 << 30, -3: 1 << 30, 1: 0}


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def has_fast_bfloat16(use_cpu: bool) -> bool:
    """Return whether bfloat16 runs in hardware. When it is emulated, it is many times slower than float32."""
    if use_cpu:
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)


def has_varlen_kernel(device: torch.device) -> bool:
    """Return whether FlashAttention can take sequences of different lengths in one call on this device."""
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    return (
        is_nvidia
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


def tune_cpu() -> None:
    """Speed up a process that runs its models on the CPU.

    This affects the whole process and cannot be undone: `malloc` keeps freed memory instead of returning it to the
    system, and under `accelerate launch` torch gets all cores. So only the commands call it, never a config or trainer.
    """
    _use_all_cores()
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def _use_all_cores() -> None:
    """Undo the limit of one thread that `accelerate launch` sets even when it starts only one process."""
    launched_alone = "ACCELERATE_DYNAMO_BACKEND" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) == 1
    if launched_alone and torch.get_num_threads() == 1:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        torch.set_num_threads(min(allowed, torch.cpu.get_capabilities()["num_physical_cores"]))
