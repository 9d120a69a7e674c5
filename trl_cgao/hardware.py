"""What the machine at hand can do."""

import torch


def has_accelerator() -> bool:
    return torch.accelerator.is_available()


def has_fast_bfloat16(use_cpu: bool) -> bool:
    """Whether bfloat16 runs in hardware. Emulated, it is many times slower than float32."""
    if use_cpu:
        capabilities = torch.cpu.get_capabilities()
        return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
