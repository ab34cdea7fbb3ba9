"""Causal attention within segments and an optional window, with three kernels behind one function.

Queries, keys and values are [n, heads, head_width]. No kernel builds an n × n mask.
"""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from blt.batch import Segments
from blt.errors import require

Backend = Literal["auto", "tiled", "banded", "flash"]


def choose_backend(wanted: Backend, device: torch.device, dtype: torch.dtype, head_width: int) -> Backend:
    can_flash = (
        device.type == "cuda"
        and dtype in (torch.bfloat16, torch.float16)
        and head_width % 8 == 0
        and head_width <= 256
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )
    if wanted == "auto":
        return "tiled" if device.type == "cpu" else "flash" if can_flash else "banded"
    require(wanted != "tiled" or device.type == "cpu", "Tiled attention runs on the CPU only.")
    require(
        wanted != "flash" or can_flash,
        "Flash attention needs an Ampere or later GPU, bf16, and a head width that is a multiple of 8.",
    )
    return wanted


def attend(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None, backend: Backend = "auto"
) -> Tensor:
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    longest = max(segments.lengths)
    reach = min(window or longest, longest) - 1
    out: Tensor
    match choose_backend(backend, q.device, q.dtype, q.shape[-1]):
        case "tiled":
            out = _TiledAttention.apply(q, k, v, segments.lengths, reach)
        case "flash":
            out = _flash(q, k, v, segments, reach)
        case _:
            out = _banded(q, k, v, segments.positions, reach)
    return out


def _flash(q: Tensor, k: Tensor, v: Tensor, segments: Segments, reach: int) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    offsets, longest = segments.offsets, max(segments.lengths)
    left = reach if reach < longest - 1 else -1
    out = varlen_attn(q, k, v, offsets, offsets, longest, longest, window_size=(left, 0))
    assert isinstance(out, Tensor)
    return out


def _banded(q: Tensor, k: Tensor, v: Tensor, positions: Tensor, reach: int) -> Tensor:
    """Any device, one kernel call: each block of queries meets an overlapping view of the keys."""
    n = len(q)
    behind = -(-reach // 16) * 16
    block = max(64, behind // 64 * 16)
    padding = -n % block

    def band(x: Tensor) -> Tensor:
        return F.pad(x, (0, 0, 0, 0, behind, padding)).unfold(0, behind + block, block).mT

    age = _ages(block, behind, q.device)
    oldest = F.pad(positions.clamp(max=reach), (0, padding)).view(-1, 1, block, 1)
    queries = rearrange(F.pad(q, (0, 0, 0, 0, 0, padding)), "(b q) h d -> b h q d", q=block)
    out = F.scaled_dot_product_attention(queries, band(k), band(v), (age >= 0) & (age <= oldest))
    return rearrange(out, "b h q d -> (b q) h d")[:n]


def _ages(block: int, behind: int, device: torch.device | str) -> Tensor:
    """[block, behind + block]: how far each key lies before each query."""
    return torch.arange(block, device=device)[:, None] - torch.arange(-behind, block, device=device)


class _Tile(NamedTuple):
    """A block of queries and just the keys in their view, in each of a run of equally long segments."""

    run: slice
    length: int
    queries: slice
    keys: slice
    mask: Tensor | None  # None: plainly causal

    def cut(self, x: Tensor, part: slice) -> Tensor:
        return x[self.run].unflatten(0, (-1, self.length))[:, part].transpose(1, 2)


_TILE_QUERIES = 64
# From this length on, the kernel skips enough of a causal square by itself.
_LONG_SEGMENT = 1024


@lru_cache(maxsize=8)
def _band_mask(reach: int, dtype: torch.dtype) -> Tensor:
    age = _ages(_TILE_QUERIES, reach, "cpu")
    return torch.zeros(age.shape, dtype=dtype).masked_fill((age < 0) | (age > reach), -torch.inf)


def _tiles(lengths: tuple[int, ...], reach: int, dtype: torch.dtype) -> Iterator[_Tile]:
    start = 0
    for length, equal in groupby(lengths):
        run = slice(start, start := start + length * len(list(equal)))
        if length <= reach + 1 and not _TILE_QUERIES < length < _LONG_SEGMENT:
            yield _Tile(run, length, slice(None), slice(None), None)
            continue
        for first in range(0, length, _TILE_QUERIES):
            size, behind = min(_TILE_QUERIES, length - first), min(first, reach)
            mask = _band_mask(reach, dtype)[:size, reach - behind : reach + size]
            yield _Tile(run, length, slice(first, first + size), slice(first - behind, first + size), mask)


class _TiledAttention(torch.autograd.Function):
    """The CPU's flash kernel, called tile by tile on views.

    Left to autograd, each tile's slices would cost a zero-filled gradient of the full size.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], reach: int) -> Tensor:
        out = q.new_empty(q.shape)
        ctx.tiles = []
        for tile in _tiles(lengths, reach, q.dtype):
            part, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
                tile.cut(q, tile.queries),
                tile.cut(k, tile.keys),
                tile.cut(v, tile.keys),
                is_causal=tile.mask is None,
                attn_mask=tile.mask,
            )
            tile.cut(out, tile.queries).copy_(part)
            ctx.tiles.append((tile, log_sums))
        ctx.save_for_backward(q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        q, k, v, out = ctx.saved_tensors
        grad_q, grad_k, grad_v = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
        for tile, log_sums in ctx.tiles:
            part_q, part_k, part_v = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
                tile.cut(grad, tile.queries),
                tile.cut(q, tile.queries),
                tile.cut(k, tile.keys),
                tile.cut(v, tile.keys),
                tile.cut(out, tile.queries),
                log_sums,
                dropout_p=0.0,
                is_causal=tile.mask is None,
                attn_mask=tile.mask,
            )
            tile.cut(grad_q, tile.queries).copy_(part_q)
            tile.cut(grad_k, tile.keys).add_(part_k)
            tile.cut(grad_v, tile.keys).add_(part_v)
        return grad_q, grad_k, grad_v, None, None
