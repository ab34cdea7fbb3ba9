"""Sums that fade as they go, h[t] = decay[t] · h[t - 1] + values[t], in matrix products and in linear time."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.compiling import operator
from blt.nn.cache import Array, CacheSize, StepPositions

# A weight below exp(-_NEGLIGIBLE) counts as zero. So one step of _FORGET is an exact restart.
_NEGLIGIBLE = 20.0
_FORGET = -21.0
_BLOCK = 32


def restarting(log_decays: Tensor, starts: Tensor) -> Tensor:
    """[n, heads] with nothing carried into the positions where `starts` is true."""
    return log_decays.masked_fill(starts[:, None], _FORGET)


def faded(log_weights: Tensor) -> Tensor:
    # The floor spares exp its slow path, and the products after it their denormal numbers.
    return log_weights.clamp(min=_FORGET).exp() * log_weights.gt(-_NEGLIGIBLE)


def in_blocks(x: Tensor, size: int) -> Tensor:
    """[n, …] to [blocks, size, …], with zeros at the end."""
    # Compiled code is tied to the outcome of each comparison of sizes, and to any size below 2.
    blocks = x.shape[0] // size + 2 if torch.compiler.is_compiling() else -(-len(x) // size)
    padding = blocks * size - x.shape[0]
    return torch.unflatten(
        F.pad(x, (0, 0) * (x.ndim - 1) + (0, padding)) if padding else x, 0, (blocks, size)
    )


def decays_in_blocks(log_decays: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """[blocks, heads, size] log decays since each block began, and [blocks, heads, to, from] weights within it."""
    # The floor keeps the sums small, and so their differences precise.
    since = in_blocks(log_decays.clamp(min=_FORGET), size).mT.cumsum(2)
    future = since.new_full((size, size), 2 * size * _FORGET).triu(1)
    return since, faded(since[..., None] - since[..., None, :] + future)


def carried_in(log_decays: Tensor, totals: Tensor) -> Tensor:
    """What each block gets from those before it, given each one's own decay and sum."""
    return torch.cat([torch.zeros_like(totals[:1]), fading_sums(log_decays, totals)[:-1]])


@operator(like=lambda log_decays, values: values.new_empty(values.shape))
def _fading_sums(log_decays: Tensor, values: Tensor) -> Tensor:
    n = len(values)
    since, weights = decays_in_blocks(log_decays, size := min(n, _BLOCK))
    sums = weights @ in_blocks(values, size).transpose(1, 2)
    if n > size:
        sums = sums.addcmul(faded(since)[..., None], carried_in(since[..., -1], sums[:, :, -1])[:, :, None])
    return sums.transpose(1, 2).flatten(0, 1)[:n].contiguous()


class _FadingSums(torch.autograd.Function):
    """The gradient of the values is a fading sum too, from the end."""

    @staticmethod
    def forward(ctx: Any, log_decays: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(log_decays, sums := _fading_sums(log_decays, values))
        return sums

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        log_decays, sums = ctx.saved_tensors
        of_values = _fading_sums(log_decays.roll(-1, 0).flip(0), grad.flip(0)).flip(0)
        return F.pad((of_values[1:] * sums[:-1]).sum(2), (0, 0, 1, 0)) * faded(log_decays), of_values


def fading_sums(log_decays: Tensor, values: Tensor) -> Tensor:
    """[n, heads] and [n, heads, width] to [n, heads, width]."""
    sums: Tensor = _FadingSums.apply(log_decays, values)
    return sums


class FadingSums:
    """The last few sums of each row of a cache."""

    def __init__(self, capacity: CacheSize, heads: int, width: int) -> None:
        self.sums = torch.zeros(capacity.rows, capacity.ring(2), heads, width, device=capacity.arrays.device)

    def at(self, rows: Tensor, entries: Tensor) -> Tensor:
        return self.sums[rows, entries % self.sums.shape[1]]

    def keep(self, rows: Array, entries: Array, sums: Tensor) -> None:
        self.sums[rows, entries % self.sums.shape[1]] = sums

    def step(self, log_decays: Tensor, values: Tensor, at: StepPositions) -> Tensor:
        log_decays = restarting(log_decays, at.positions == 0)
        carried = faded(log_decays)[..., None] * self.at(at.rows, at.entries - 1)
        if isinstance(at.held, slice):
            sums = values + carried
        else:  # A row may have several positions, of which only the first follows what is kept.
            is_first = F.pad(at.rows[1:] != at.rows[:-1], (1, 0), value=True)
            sums = fading_sums(restarting(log_decays, is_first), values + carried * is_first[:, None, None])
        self.keep(at.rows, at.entries, sums)
        return sums
