"""Ways to train a model in less time or memory with the same results, applied from outside the model."""

import ctypes
import platform
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from blt.nn.attention import Backend
from blt.nn.layers import Layer
from blt.nn.mixers.attention import Attention

# The numbers of two of mallopt's options, from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, for the whole process.

    Each step would fault its activations in again, which takes a fifth of its time on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(_M_MMAP_MAX, 0)


def use_attention(model: nn.Module, backend: Backend) -> None:
    for module in model.modules():
        if isinstance(module, Attention):
            module.backend = backend


def compile_layers(model: nn.Module, backend: Any = "inductor") -> None:
    """Compile the pure tensor functions between the attention kernels.

    Layers of one shape share their code, and the number of positions is symbolic from the start, so
    varying patch counts compile nothing new.
    """
    torch.compiler.reset()  # The shapes of a sweep's earlier jobs would count against the limit on variants.
    for module in model.modules():
        for method in module.compiled_methods if isinstance(module, Layer) else ():
            setattr(module, method, _compiled_in_training(getattr(module, method), backend))


def _compiled_in_training(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    compiled = torch.compile(function, backend=backend, fullgraph=True)

    def call(*tensors: Any) -> Any:
        # Validation is too brief to repay more compiling, and a filler's single position would force it.
        if not torch.is_grad_enabled() or len(tensors[0]) == 1:
            return function(*tensors)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*tensors)

    return call


def checkpoint_activations(model: nn.Module) -> None:
    """Keep only each layer's input for the backward pass, and compute the rest again."""
    for module in model.modules():
        if isinstance(module, Layer):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)


def matmul_rate(device: torch.device, dtype: torch.dtype, repeats: int = 3) -> float:
    """FLOPs per second of a large matrix product: the ceiling that utilisation is measured against."""
    size = 8192 if device.type == "cuda" else 1024 if dtype == torch.float32 else 256
    matrix = torch.randn(size, size, generator=torch.Generator(device), device=device, dtype=dtype)
    fastest = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * size**3 / fastest
