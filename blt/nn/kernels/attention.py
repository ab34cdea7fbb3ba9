"""Causal attention within segments and an optional window: one function, and the kernels behind it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from blt.batch import Segments
from blt.compiling import operator, while_tracing
from blt.errors import require
from blt.nn.kernels.tiled_attention import ages, tiled

Backend = Literal["auto", "tiled", "banded", "flash", "flash_grouped"]


def _flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None, **options: Any) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn  # It is a registered operator itself.

    offsets, longest = segments.offsets, segments.longest
    left = window - 1 if window and window < longest else -1
    if padding := -(width := q.shape[-1]) % 8:  # The kernel takes multiples of 8, and zeros change no score.
        q, k, v = (F.pad(each, (0, padding)) for each in (q, k, v))
        options["scale"] = width**-0.5
    out = varlen_attn(q, k, v, offsets, offsets, longest, longest, window_size=(left, 0), **options)
    assert isinstance(out, Tensor)
    return out[..., :width] if padding else out


def _flash_with_copies(q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None) -> Tensor:
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    return _flash(q, k, v, segments, window)


def _in_bands(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, window: int) -> Tensor:
    """Any device, one kernel call: each block of queries meets an overlapping view of the keys."""
    n, group = len(q), q.shape[1] // k.shape[1]
    behind = -((1 - window) // 16) * 16
    block = max(64, behind // 64 * 16)
    padding = -n % block

    def band(x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, behind, padding)).unfold(0, behind + block, block).mT

    age = ages(block, behind, q.device)
    oldest = F.pad(positions.clamp(max=window - 1), (0, padding)).view(-1, 1, block, 1)
    in_view = ((age >= 0) & (age <= oldest)).repeat(1, 1, group, 1)
    queries = rearrange(F.pad(q, (0, 0, 0, 0, 0, padding)), "(b q) (h g) d -> b h (g q) d", q=block, g=group)
    out = F.scaled_dot_product_attention(queries, band(k), band(v), in_view)
    return rearrange(out, "b h (g q) d -> (b q) (h g) d", g=group)[:n]


@operator(like=lambda q, *_: q.new_empty(q.shape))
def banded_attention(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, window: int) -> Tensor:
    return _in_bands(q, k, v, positions, window).contiguous()


@operator(like=lambda grad, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))
def banded_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    pull_back = torch.func.vjp(partial(_in_bands, positions=positions, window=window), q, k, v)[1]
    grad_q, grad_k, grad_v = (each.clone(memory_format=torch.contiguous_format) for each in pull_back(grad))
    return grad_q, grad_k, grad_v


class _Banded(torch.autograd.Function):
    """Traced, the bands would be compiled again for each length of the longest segment."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, positions: Tensor, window: int) -> Tensor:
        ctx.save_for_backward(q, k, v, positions)
        ctx.window = window
        return banded_attention(q, k, v, positions, window)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, positions = ctx.saved_tensors
        return *banded_attention_backward(grad, q, k, v, positions, ctx.window), None, None


def _banded(q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None) -> Tensor:
    seen = torch.sym_min(window or segments.longest, segments.longest)
    out: Tensor = (_Banded.apply if torch.compiler.is_compiling() else _in_bands)(
        q, k, v, segments.positions, seen
    )
    return out


def _can_flash(device: torch.device, dtype: torch.dtype, head_width: int) -> bool:
    return (
        device.type == "cuda"
        and dtype in (torch.bfloat16, torch.float16)
        and head_width <= 256
        and torch.cuda.get_device_properties(device).major >= 8
    )


class Kernel(NamedTuple):
    attend: Callable[[Tensor, Tensor, Tensor, Segments, int | None], Tensor]
    runs: Callable[[torch.device, torch.dtype, int], bool]
    limit: str = ""


_FLASH_LIMIT = "Flash attention needs an Ampere or later GPU, bf16, and a head width of at most 256."

# `auto` takes the first that runs.
KERNELS: dict[Backend, Kernel] = {
    "tiled": Kernel(tiled, lambda device, *_: device.type == "cpu", "Tiled attention runs on the CPU only."),
    "flash": Kernel(_flash_with_copies, _can_flash, _FLASH_LIMIT),
    "banded": Kernel(_banded, lambda *_: True),
    "flash_grouped": Kernel(partial(_flash, enable_gqa=True), _can_flash, _FLASH_LIMIT),
}


def choose_backend(wanted: Backend, device: torch.device, dtype: torch.dtype, head_width: int) -> Backend:
    if wanted == "auto":
        return next(name for name, kernel in KERNELS.items() if kernel.runs(device, dtype, head_width))
    require(KERNELS[wanted].runs(device, dtype, head_width), KERNELS[wanted].limit)
    return wanted


_kernels_run: set[Backend] = set()


@contextmanager
def noting_kernels() -> Iterator[set[Backend]]:
    """Gives a set, which afterwards holds the kernels that ran. A compiled pass tells only the first time."""
    _kernels_run.clear()
    yield (names := set[Backend]())
    names |= _kernels_run


@while_tracing
def _note(kernel: Backend) -> None:
    _kernels_run.add(kernel)


def attend(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None, backend: Backend = "auto"
) -> Tensor:
    _note(kernel := choose_backend(backend, q.device, q.dtype, q.shape[-1]))
    return KERNELS[kernel].attend(q, k, v, segments, window)
