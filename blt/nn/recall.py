"""Recall: the id that came next, the last time that a position's n-gram came up in its segment.

An induction head learns to look this up. Here it costs no FLOPs. Both functions give an id for each of the rising
`sizes`, and 0 where the n-gram is new. As 0 also pads a segment's start, an input of 0 recalls nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import Segments
from blt.nn.stepping import Array

_HASH_BASE = 0x61C8_8646_80B5_83EB


def recalled_in_segments(inputs: Tensor, segments: Segments, sizes: Sequence[int]) -> Tensor:
    """For every position. A stable sort by 64-bit hash puts each just after the last with its segment and n-gram."""
    recent, following = segments.recent(inputs, sizes[-1]), inputs.roll(-1)
    hashes, found = segments.starts.cumsum(0), []
    for size in range(1, sizes[-1] + 1):
        hashes = hashes * _HASH_BASE + recent[:, -size]
        if size in sizes:
            ordered, order = hashes.sort(stable=True)
            ids = following[order[:-1]] * (ordered[1:] == ordered[:-1])
            found.append(torch.empty_like(inputs).index_copy_(0, order, F.pad(ids, (1, 0))))
    return torch.stack(found, 1) * (inputs != 0)[:, None]


def recalled_by_the_last(history: Array, sizes: Sequence[int], xp: Any) -> Array:
    """For a step of generation, in torch or NumPy. Each row is a segment so far, after at least `sizes[-1]` zeros."""
    past, found = xp.flip(history, (1,)), []
    rows, matches = xp.arange(past.shape[0], device=past.device), past[:, :1] != 0
    for size in range(1, sizes[-1] + 1):
        matches = (past[:, size:] == past[:, size - 1 : size]) & matches[:, : past.shape[1] - size]
        if size in sizes:
            latest = xp.asarray(matches, dtype=xp.uint8).argmax(1)  # The first of equals.
            found.append(past[rows, latest] * matches[rows, latest])
    return xp.stack(found, 1)
