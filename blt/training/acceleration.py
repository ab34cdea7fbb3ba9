"""Ways to train a model in less time or memory with the same results, applied from outside the model."""

import ctypes
import mmap
import platform
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from blt.compiling import varying
from blt.models.base import Model
from blt.nn import tables
from blt.nn.attention import Backend
from blt.nn.hash_embedding import HashEmbedding
from blt.nn.layers import Layer
from blt.nn.mixers.attention import Attention

# The numbers of two of mallopt's options, from glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_HUGE_PAGED_BYTES = 2**32


@cache
def keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the system, for the whole process.

    Each step would fault its activations in again, which takes a fifth of its time on a CPU.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    libc.mallopt(_M_MMAP_MAX, 0)
    # The heap's next part gets huge pages, where the system offers them. It takes no memory until it is used.
    libc.valloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(_HUGE_PAGED_BYTES)
    if block := ctypes.c_void_p(libc.valloc(size)):
        libc.madvise(block, size, mmap.MADV_HUGEPAGE)
        libc.free(block)


def use_attention(model: nn.Module, backend: Backend) -> None:
    for module in model.modules():
        if isinstance(module, Attention):
            module.backend = backend


def join_tables(model: nn.Module, keep_values: bool = True) -> None:
    """So that each embedding reads all of its tables in one look-up. Call it once the model is on its device."""
    for module in model.modules():
        weights = module.plain_weights() if isinstance(module, HashEmbedding) else []
        if weights and not any(isinstance(each, DTensor) for each in weights):
            tables.join(weights, keep_values)


def compile_layers(model: Model, backend: Any = "inductor") -> None:
    """Compile training's forward pass and loss, each as one graph where the model allows, and so their gradients.

    The numbers of bytes, patches and segments are symbolic from the start, so no later batch compiles anything.
    """
    torch.compiler.reset()  # The shapes of a sweep's earlier jobs would count against the limit on variants.
    for method in ("_call_forward", "_cross_entropy"):
        setattr(model, method, _compiled_in_training(getattr(model, method), backend))


def is_compiled(model: Model) -> bool:
    return "_call_forward" in vars(model)


def _compiled_in_training(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    compiled = torch.compile(function, backend=backend)

    def call(*arguments: Any) -> Any:
        # Validation is too brief to repay more compiling, and a filler's single position would force it.
        if not torch.is_grad_enabled() or len(arguments[0]) == 1:
            return function(*arguments)
        return compiled(*map(varying, arguments))

    return call


def checkpoint_activations(model: nn.Module) -> None:
    """Keep only each layer's input for the backward pass, and compute the rest again."""
    for module in model.modules():
        if isinstance(module, Layer):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)


def matmul_rate(device: torch.device, dtype: torch.dtype, repeats: int = 3) -> float:
    """FLOPs per second of a large matrix product: the ceiling that utilisation is measured against."""
    # A GPU gets larger ones until they take long enough to time.
    for size in (
        (1024, 2048, 4096, 8192) if device.type == "cuda" else (1024 if dtype == torch.float32 else 256,)
    ):
        matrix = torch.randn(size, size, generator=torch.Generator(device), device=device, dtype=dtype)
        fastest = float("inf")
        for _ in range(repeats):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            fastest = min(fastest, time.perf_counter() - start)
        if fastest > 0.005:
            break
    return 2 * size**3 / fastest
