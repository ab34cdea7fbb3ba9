"""Causal attention within segments and an optional window, with three kernels behind one function.

Queries, keys and values are [n, heads, head_width]. The tiled and flash kernels build no mask that
grows with n. The banded one builds one of n × the window, or of n × the longest segment with no window.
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
        case "tiled" if reach < _SHORT_WINDOW and q.dtype == torch.float32 and not torch.is_grad_enabled():
            out = _short(q, k, v, segments, reach)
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


_SHORT_WINDOW, _SHORT_BLOCK = 64, 16


def _short(q: Tensor, k: Tensor, v: Tensor, segments: Segments, reach: int) -> Tensor:
    """As `_banded`, in two plain products. For so few keys, those beat the CPU's flash kernel."""
    (n, heads, width), block = q.shape, _SHORT_BLOCK
    behind, padding = -(-reach // block) * block, -n % block
    if (key := ("short", reach)) not in segments.derived:
        age = _ages(block, behind, "cpu")
        oldest = F.pad(segments.positions.clamp(max=reach), (0, padding)).view(-1, block, 1)
        segments.derived[key] = torch.where((age >= 0) & (age <= oldest), 0.0, -torch.inf)
    mask = segments.derived[key]

    def band(x: Tensor, before: int) -> Tensor:
        """[heads · blocks, head_width, before + block], with one head after the other."""
        flat = x.new_empty(before + heads * (n + padding), width)
        by_head = flat[before:].view(heads, -1, width)
        flat[:before], by_head[:, :n], by_head[:, n:] = 0, x.transpose(0, 1), 0
        return flat.unfold(0, before + block, block)

    scores = band(q, 0).mT.bmm(band(k, behind)).view(heads, *mask.shape)
    weights = torch.add(mask, scores, alpha=width**-0.5, out=scores).flatten(0, 1).softmax(-1)
    return weights.bmm(band(v, behind).mT).view(heads, -1, width)[:, :n].transpose(0, 1)


def _ages(block: int, behind: int, device: torch.device | str) -> Tensor:
    """[block, behind + block]: how far each key lies before each query."""
    return torch.arange(block, device=device)[:, None] - torch.arange(-behind, block, device=device)


class _Tile(NamedTuple):
    """A block of queries, and just the keys in their view."""

    queries: tuple[int, int]  # (start, size)
    keys: tuple[int, int]
    mask: Tensor | None  # None: plainly causal


_TILE_QUERIES = 64
# From this length on, the kernel skips enough of a causal square by itself.
_LONG_SEGMENT = 1024


@lru_cache(maxsize=8)
def _band_mask(reach: int, dtype: torch.dtype) -> Tensor:
    age = _ages(_TILE_QUERIES, reach, "cpu")
    return torch.zeros(age.shape, dtype=dtype).masked_fill((age < 0) | (age > reach), -torch.inf)


def _tiles(length: int, reach: int, dtype: torch.dtype) -> Iterator[_Tile]:
    if length <= reach + 1 and not _TILE_QUERIES < length < _LONG_SEGMENT:
        yield _Tile((0, length), (0, length), None)
        return
    for first in range(0, length, _TILE_QUERIES):
        size, behind = min(_TILE_QUERIES, length - first), min(first, reach)
        mask = _band_mask(reach, dtype)[:size, reach - behind : reach + size]
        yield _Tile((first, size), (first - behind, behind + size), mask)


def _tiled_views(
    by_query: list[Tensor], by_key: list[Tensor], lengths: tuple[int, ...], reach: int
) -> Iterator[tuple[list[Tensor], list[Tensor], Tensor | None]]:
    """Each tile's [segments, heads, positions, head_width] views. Equally long neighbours go together."""
    start = 0
    for length, equal in groupby(lengths):
        run = slice(start, start := start + length * len(list(equal)))
        queries, keys = (
            [x[run].unflatten(0, (-1, length)).transpose(1, 2) for x in tensors]
            for tensors in (by_query, by_key)
        )
        for tile in _tiles(length, reach, by_query[0].dtype):
            yield (
                [x.narrow(2, *tile.queries) for x in queries],
                [x.narrow(2, *tile.keys) for x in keys],
                tile.mask,
            )


class _TiledAttention(torch.autograd.Function):
    """The CPU's flash kernel, called tile by tile on views.

    Left to autograd, each tile's slices would cost a zero-filled gradient of the full size.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, lengths: tuple[int, ...], reach: int) -> Tensor:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
        out, log_sums = (
            q.new_empty(q.shape),
            q.new_empty(q.shape[:2], dtype=torch.promote_types(q.dtype, torch.float32)),
        )
        for (queries, *results), keys, mask in _tiled_views([q, out, log_sums], [k, v], lengths, reach):
            torch._foreach_copy_(results, kernel(queries, *keys, is_causal=mask is None, attn_mask=mask))
        ctx.save_for_backward(q, k, v, out, log_sums)
        ctx.lengths, ctx.reach = lengths, reach
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        q, k, v, out, log_sums = ctx.saved_tensors
        grads = grad_q, grad_k, grad_v = q.new_empty(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)
        views = _tiled_views([grad, q, out, log_sums, grad_q], [k, v, grad_k, grad_v], ctx.lengths, ctx.reach)
        for (grad, q, out, log_sums, grad_q), (k, v, grad_k, grad_v), mask in views:
            parts = kernel(grad, q, k, v, out, log_sums, 0.0, mask is None, attn_mask=mask)
            grad_q.copy_(parts[0])
            grad_k.add_(parts[1])
            grad_v.add_(parts[2])
        return *grads, None, None
