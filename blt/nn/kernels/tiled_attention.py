"""Attention on the CPU: plain products over tiles of queries, each with just the keys in its view.

A tile is a view, and its scores fit the processor's cache. Under a short window the backward pass finds the
attention weights kept, and otherwise it computes most of them again.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from blt.batch import Segments
from blt.compiling import operator
from blt.nn.processor import has_bf16_units

# Up to this reach, tiles ignore where segments end, and leave that to their masks.
_SHORT_REACH = 128
_SCORES_IN_A_TILE = 2**20
_BLOCK = 128  # Of queries, under a longer reach.


class _Tile(NamedTuple):
    """One block of queries in all heads, or consecutive `blocks` in one `head`."""

    first: int
    size: int  # Of a block,
    behind: int  # which also sees this many keys before it.
    mask: Tensor  # [blocks or 1, size, 1, behind + size]
    blocks: int = 1
    head: int | None = None
    masks_edges_only: bool = False  # Whether the keys in the middle are in view of every query.

    def of(self, x: Tensor, behind: int = 0) -> Tensor:
        """[n, key_heads, …] to [heads or blocks, behind + size, …]."""
        row, head, *rest = x.stride()
        batch, step = (x.shape[1], head) if self.head is None else (self.blocks, self.size * row)
        start = x.storage_offset() + (self.first - behind) * row + (self.head or 0) * head
        return x.as_strided((batch, behind + self.size, *x.shape[2:]), (step, row, *rest), start)

    def factor(self, x: Tensor, behind: int = 0) -> Tensor:
        """As `of`, for a product."""
        view = self.of(x, behind)
        # oneDNN takes no gaps, and torch's own copy for it would also transpose.
        if x.itemsize < 4 or torch.backends.mkldnn.matmul.fp32_precision == "bf16":  # type: ignore[attr-defined]
            view = view.new_empty(view.shape, dtype=_product_type(x)).copy_(view)
        return view.flatten(1, -2)

    def weights(self, queries: Tensor, keys: Tensor, place: Tensor | None = None) -> Tensor:
        """Scores in bf16 would be too coarse for a softmax, so its result alone is rounded."""
        if queries.dtype == torch.bfloat16:
            weights = self.weights(queries.float(), keys.float())
            return weights.bfloat16() if place is None else place.copy_(weights)
        scores = queries.new_empty(*queries.shape[:2], keys.shape[1]) if place is None else place
        scores.baddbmm_(queries, keys.mT, beta=0, alpha=keys.shape[2] ** -0.5)
        by_position = scores.view(scores.shape[0], self.size, -1, scores.shape[2])
        has_middle = self.masks_edges_only and self.behind > (edge := _BLOCK + self.size)
        for columns in (slice(edge), slice(self.behind, None)) if has_middle else (slice(None),):
            by_position[..., columns].add_(self.mask[..., columns])
        return torch.softmax(scores, -1, out=scores)

    def add_to_keys(self, sums: Tensor, values: Tensor, factor: float) -> None:
        # Consecutive blocks share keys, so their parts go in one at a time.
        if self.head is None:
            self.of(sums, self.behind).add_(values, alpha=factor)
        else:
            for target, part in zip(
                *(x.split(self.size, 1) for x in (self.of(sums, self.behind), values)), strict=True
            ):
                target.add_(part, alpha=factor)


def ages(block: int, behind: int, device: torch.device | str = "cpu") -> Tensor:
    """[block, behind + block]: how far each key lies before each query."""
    keys = torch.arange(-behind, block, device=device, dtype=torch.int32)
    return keys[behind:, None] - keys


def _masks(oldest: Tensor, block: int, behind: int) -> Tensor:
    """From the age of the oldest key that each query may see."""
    age = ages(block, behind)
    return torch.where((age >= 0) & (age <= oldest.view(-1, block, 1)), 0.0, -torch.inf)[:, :, None]


@lru_cache(maxsize=8)
def _mask_within_a_segment(reach: int, block: int, behind: int) -> Tensor:
    return _masks(torch.full((block,), reach), block, behind)


def _in_one_call_a_head(first: int, count: int, masks: Tensor, heads: int) -> Iterator[_Tile]:
    _, block, _, keys = masks.shape
    most = max(_SCORES_IN_A_TILE // (block * keys), 1)
    for start in range(0, count, most):
        own = masks.expand(count, -1, -1, -1)[start : start + most]
        yield from (
            _Tile(first + start * block, block, keys - block, own, len(own), head, len(masks) < count)
            for head in range(heads)
        )


def _across_segments(segments: Segments, reach: int, heads: int) -> Iterator[_Tile]:
    block, oldest = 16 if reach <= 32 else 32, segments.positions.clamp(max=reach)
    behind = -(-reach // block) * block
    first = min(behind + (len(oldest) - behind) % block, len(oldest))
    if first:
        yield _Tile(0, first, 0, _masks(oldest[:first], first, 0))
    if count := (len(oldest) - first) // block:
        yield from _in_one_call_a_head(first, count, _masks(oldest[first:], block, behind), heads)


def _within_a_segment(length: int, reach: int, heads: int) -> Iterator[_Tile]:
    behind = -(-reach // _BLOCK) * _BLOCK
    mask, count = _mask_within_a_segment(reach, _BLOCK, behind), max(length - behind, 0) // _BLOCK
    if count < 4 * heads:
        count = 0
    yield from _in_one_call_a_head(behind, count, mask, heads)
    for first in range(0, length, _BLOCK):
        if not behind <= first < behind + count * _BLOCK:
            size, seen = min(_BLOCK, length - first), min(first, behind)
            yield _Tile(
                first, size, seen, mask[:, :size, :, behind - seen : behind + size], masks_edges_only=True
            )


class _Run(NamedTuple):
    """Part of a batch. Segments of one length lie side by side, as if they were further heads of one."""

    positions: slice
    abreast: int
    tiles: list[_Tile]

    def take(self, x: Tensor) -> Tensor:
        own = x[self.positions]
        return torch.cat(own.chunk(self.abreast), dim=1) if self.abreast > 1 else own

    def put_back(self, x: Tensor, taken: Tensor) -> None:
        if self.abreast > 1:
            torch.cat(taken.chunk(self.abreast, dim=1), out=x[self.positions])


@lru_cache(maxsize=4)
def _runs(offsets: tuple[int, ...], window: int | None, heads: int) -> list[_Run]:
    lengths = [stop - start for start, stop in pairwise(offsets)]
    reach, runs, start = min(window or max(lengths), max(lengths)) - 1, [], 0
    if reach <= _SHORT_REACH:
        return [_Run(slice(None), 1, [*_across_segments(Segments.of(lengths), reach, heads)])]
    for length, equal in groupby(filter(None, lengths)):
        most = max(_SCORES_IN_A_TILE // (heads * _BLOCK * min(length, reach + _BLOCK)), 1)
        for left in range(len([*equal]), 0, -most):
            abreast = min(left, most)
            tiles = [*_within_a_segment(length, reach, heads * abreast)]
            runs.append(_Run(slice(start, start := start + abreast * length), abreast, tiles))
    return runs


def _sum_type(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _product_type(x: Tensor) -> torch.dtype:
    return x.dtype if x.dtype == torch.bfloat16 and has_bf16_units(x.device) else _sum_type(x)


def _prepared(by_query: list[Tensor], by_key: list[Tensor]) -> list[Tensor]:
    """With the queries that share a head of keys along an axis of their own."""
    return [x.unflatten(1, (by_key[0].shape[1], -1)) for x in by_query] + by_key


def _walk(
    inputs: list[Tensor], results: list[Tensor], offsets: Tensor, window: int | None, kept: Tensor
) -> Iterator[tuple[_Tile, list[Tensor], list[Tensor], Tensor | None]]:
    """Each tile, its run's inputs (queries first) and results, and the place of its weights while `kept` has room."""
    used, (_, heads, group, _) = 0, inputs[0].shape
    for run in _runs(tuple(offsets.tolist()), window, heads):
        own_inputs, own_results = [*map(run.take, inputs)], [*map(run.take, results)]
        for tile in run.tiles:
            batch = heads * run.abreast if tile.head is None else tile.blocks
            shape = (batch, tile.size * group, tile.behind + tile.size)
            start, used = used, used + math.prod(shape)
            yield tile, own_inputs, own_results, kept[start:used].view(shape) if used <= len(kept) else None
        for result, own in zip(results, own_results, strict=True):
            run.put_back(result, own)


def _results(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, window: int | None, keeps: bool
) -> tuple[Tensor, Tensor]:
    """The output, and room for weights: at most five for each value of the queries."""
    n, heads, width = q.shape
    seen = -(-(window or _SHORT_REACH) // 32) * 32
    size = n * heads * min(seen + 32, 5 * width) * (keeps and seen <= _SHORT_REACH)
    return q.new_empty(q.shape), q.new_empty(size, dtype=_product_type(q))


@operator(like=_results)
def tiled_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, window: int | None, keeps: bool
) -> tuple[Tensor, Tensor]:
    out, kept = _results(q, k, v, offsets, window, keeps)
    inputs = _prepared([q], [k, v])
    results = [out.view(inputs[0].shape)]
    with torch.autocast("cpu", enabled=False):
        for tile, (q, k, v), (grouped,), place in _walk(inputs, results, offsets, window, kept):
            weights = tile.weights(tile.factor(q), tile.factor(k, tile.behind), place)
            (target := tile.of(grouped)).copy_(weights.bmm(tile.factor(v, tile.behind)).view_as(target))
    return out, kept


@operator(like=lambda grad, q, k, v, *_: tuple(x.new_empty(x.shape) for x in (q, k, v)))
def tiled_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, kept: Tensor, window: int | None
) -> tuple[Tensor, Tensor, Tensor]:
    dtype, scale, inputs = q.dtype, q.shape[2] ** -0.5, _prepared([q, grad], [k, v])
    results = [
        inputs[0].new_empty(inputs[0].shape),
        *(x.new_zeros(x.shape, dtype=_sum_type(x)) for x in (k, v)),
    ]
    with torch.autocast("cpu", enabled=False):
        for tile, (q, grad, k, v), (grad_q, grad_k, grad_v), place in _walk(
            inputs, results, offsets, window, kept
        ):
            queries, keys = tile.factor(q), tile.factor(k, tile.behind)
            weights = tile.weights(queries, keys) if place is None else place
            grads, target = tile.factor(grad), tile.of(grad_q)
            tile.add_to_keys(grad_v, weights.mT.bmm(grads), 1.0)
            slopes = grads.bmm(tile.factor(v, tile.behind).mT)
            torch._softmax_backward_data(slopes, weights, -1, weights.dtype, grad_input=slopes)
            tile.add_to_keys(grad_k, slopes.mT.bmm(queries), scale)
            target.copy_(slopes.bmm(keys).view_as(target).mul_(scale))
    return results[0].flatten(1, 2), results[1].to(dtype), results[2].to(dtype)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, window: int | None, keeps: bool
    ) -> Tensor:
        out, kept = tiled_attention(q, k, v, offsets, window, keeps)
        ctx.save_for_backward(q, k, v, offsets, kept)
        ctx.window = window
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, offsets, kept = ctx.saved_tensors
        return *tiled_attention_backward(grad, q, k, v, offsets, kept, ctx.window), None, None, None


def tiled(q: Tensor, k: Tensor, v: Tensor, segments: Segments, window: int | None) -> Tensor:
    out: Tensor = _Tiled.apply(q, k, v, segments.offsets, window, torch.is_grad_enabled())
    return out
