"""Reads a row from each of several tables, and sums them, in one look-up.

The tables stay separate weights. Like those of torch's recurrent layers, they can lie end to end in one block.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.nn.kernels.fused import trains_eagerly


@torch.no_grad()
def join(weights: Sequence[Tensor], keep_values: bool = True) -> None:
    """Moves the weights into one block. Whatever moves or replaces them later undoes that, and no harm is done."""
    block = weights[0].new_empty(len(weights), *weights[0].shape)
    for weight, place in zip(weights, block, strict=True):
        weight.data = place.copy_(weight) if keep_values else place


def are_joined(weights: Sequence[Tensor]) -> bool:
    first = weights[0]
    return type(first.data) is Tensor and all(
        each.untyped_storage() is first.untyped_storage() and each.storage_offset() == index * first.numel()
        for index, each in enumerate(weights)
    )


def summed_rows(weights: Sequence[Tensor], rows: Tensor, shares: Tensor | None, sparse: bool) -> Tensor:
    """[n, tables] rows of joined weights, each times its share, to [n, width]."""
    out: Tensor = _SummedRows.apply(rows, shares, sparse, *weights)
    return out


class _SummedRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, shares: Tensor | None, sparse: bool, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(rows, shares)
        ctx.sparse, ctx.shape = sparse, weights[0].shape
        length, width = ctx.shape
        block = weights[0].detach().as_strided((len(weights) * length, width), (width, 1))
        return F.embedding_bag(_in_block(rows, length), block, mode="sum", per_sample_weights=shares)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _sparse_gradients if ctx.sparse else _dense_gradients
        rows, shares = ctx.saved_tensors
        return None, None, None, *gradients(grad.contiguous(), rows, shares, ctx.shape)


def _in_block(rows: Tensor, length: int) -> Tensor:
    return rows + length * torch.arange(rows.shape[1], device=rows.device)


def _dense_gradients(grad: Tensor, rows: Tensor, shares: Tensor | None, shape: torch.Size) -> list[Tensor]:
    return [
        torch.ops.aten.embedding_dense_backward(
            grad if shares is None else grad * shares[:, table, None], own.contiguous(), shape[0], -1, False
        )
        for table, own in enumerate(rows.T)
    ]


def _sparse_gradients(grad: Tensor, rows: Tensor, shares: Tensor | None, shape: torch.Size) -> list[Tensor]:
    """Already coalesced: sorted by row, the positions are bags of the gradient's own rows."""
    length, tables = shape[0], rows.shape[1]
    ordered, order = _in_block(rows, length).flatten().sort(stable=True)
    touched, counts = ordered.unique_consecutive(return_counts=True)
    shares = None if shares is None else shares.flatten()[order]
    sums = F.embedding_bag(
        order // tables, grad, counts.cumsum(0) - counts, mode="sum", per_sample_weights=shares
    )
    sizes = torch.bincount(touched // length, minlength=tables).tolist()
    return [
        torch.sparse_coo_tensor(own[None], values, shape, check_invariants=False, is_coalesced=True)
        for own, values in zip((touched % length).split(sizes), sums.split(sizes), strict=True)
    ]


def bag_sums(weight: Tensor, rows: Tensor) -> Tensor:
    """[n, entries] rows of one table to [n, width]."""
    if weight.is_cpu and trains_eagerly(weight):
        out: Tensor = _BagSums.apply(weight, rows)
        return out
    return F.embedding_bag(rows, weight, mode="sum")


class _BagSums(torch.autograd.Function):
    """Its gradient is one more look-up, which is several times as fast as torch's own."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.length = len(weight)
        return F.embedding_bag(rows, weight.detach(), mode="sum")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (rows,) = ctx.saved_tensors
        order, counts = rows.flatten().argsort(stable=True), rows.flatten().bincount(minlength=ctx.length)
        return F.embedding_bag(
            order // rows.shape[1], grad.contiguous(), counts.cumsum(0) - counts, mode="sum"
        ), None
