"""Recall: which ids followed, the last few times that a position's n-gram came up in its segment.

It is what an induction head learns to look up, for no FLOPs. Both functions give [n, sizes · depth] ids, by size and
then from the latest time back. 0 stands for none. It also pads a segment's start, so an input of 0 recalls nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import Segments
from blt.nn.stepping import Array

_ODD = 0x61C8_8646_80B5_83EB


def recalled_in_segments(inputs: Tensor, segments: Segments, sizes: Sequence[int], depth: int) -> Tensor:
    """For every position. A stable sort of 64-bit hashes puts each after the earlier ones with its n-gram."""
    recent, following = segments.recent(inputs, max(sizes)), inputs.roll(-1)
    keys, found = segments.starts.cumsum(0), []
    for size in range(1, max(sizes) + 1):
        keys = keys * _ODD + recent[:, -size]
        if size in sizes:
            ordered, order = keys.sort(stable=True)
            earlier, ids = F.pad(ordered, (depth, 0)), F.pad(following[order], (depth, 0))
            times = [
                ids[depth - back : -back] * (earlier[depth - back : -back] == ordered)
                for back in range(1, depth + 1)
            ]
            found.append(
                inputs.new_empty(inputs.shape[0], depth).index_copy_(0, order, torch.stack(times, 1))
            )
    return torch.cat(found, 1) * (inputs != 0)[:, None]


def recalled_by_the_last(history: Array, sizes: Sequence[int], depth: int, xp: Any) -> Array:
    """In generation, in torch or NumPy. A row of `history` is a segment so far, after at least `max(sizes)` zeros."""
    past, found = xp.flip(history, (1,)), []
    rows = xp.arange(past.shape[0], device=past.device)
    matches = past[:, :1] != 0
    for size in range(1, max(sizes) + 1):
        matches = (past[:, size:] == past[:, size - 1 : size]) & matches[:, : past.shape[1] - size]
        left = xp.asarray(matches, dtype=xp.uint8, copy=True)
        for _ in range(depth * (size in sizes)):
            latest = left.argmax(1)
            found.append(past[rows, latest] * left[rows, latest])
            left[rows, latest] = 0
    return xp.stack(found, 1)
