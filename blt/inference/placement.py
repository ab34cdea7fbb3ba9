"""The device and the precision that a user asks for."""

from collections.abc import Container

import torch

from blt.errors import BLTError, require

_FLOATING = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_INT8: Container[object] = ("int8", torch.int8)


def floating_type(name: str | torch.dtype) -> torch.dtype:
    require(name not in _INT8, "dtype=int8 is for one process on a CPU. Use dtype=bfloat16 here.")
    dtype = _FLOATING.get(name) if isinstance(name, str) else name
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise BLTError(f"dtype must be one of {', '.join(_FLOATING)}, int8, not {name}")
    return dtype


def weight_type(name: str | torch.dtype, device: torch.device) -> torch.dtype:
    if name not in _INT8:
        return floating_type(name)
    require(device.type == "cpu", "dtype=int8 is for a CPU. Add device=cpu, or use dtype=bfloat16.")
    return torch.int8


def usable_device(name: str | torch.device, dtype: str | torch.dtype | None = None) -> torch.device:
    """`auto` is a CUDA device if there is one that runs `dtype`, and otherwise the CPU."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and dtype not in _INT8 else "cpu"
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, TypeError):
        raise BLTError(f"The device {name} is not available here.") from None
