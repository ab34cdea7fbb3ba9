"""What this machine's processors can do, where that decides which kernel is fastest."""

import torch


def has_bf16_units(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device) >= (8, 0)
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))  # So has every CPU with AMX.


def is_amd_cpu() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # No other maker has this flag.
