"""The terms of cached generation: how large a cache is, and where a pass or a step goes in it.

A cache holds several sequences, its rows. All that it keeps is indexed by row and entry, and the host says which
entry a step is for. So a step can be repeated or taken back, and a row that must wait can be given its next entry.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")
Array = Any  # A tensor, or its NumPy twin.


class ArrayBackend:
    """The library that steps run in. This one is torch, in which everything is its own twin."""

    xp: Any = torch

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def twin(self, part: T) -> T:
        """A tensor, layer or mixer's state as a step uses it. It shares the memory of `part`."""
        return part

    def of(self, values: np.ndarray) -> Array:
        return torch.from_numpy(values).to(self.device, non_blocking=True)

    def read(self, values: Array) -> np.ndarray:
        return np.asarray(values.cpu())


@dataclass(frozen=True)
class CacheSize:
    rows: int
    entries: int  # In each row.
    patches: int
    rollback: int  # How many entries may be taken back.
    arrays: ArrayBackend
    has_fixed_shapes: bool = False  # As steps need, to be compiled or captured.

    def ring(self, reach: int | None) -> int:
        """The slots for what is read from `reach` entries at most. Entry e lies in slot `e % slots`."""
        return min((reach or self.entries) + self.rollback, self.entries)


class StepPositions(NamedTuple):
    """The n positions of a step. Each is the next of a row, or follows the one before it in this step."""

    rows: Array  # [n]
    entries: Array  # [n]
    positions: Array  # [n]: within their segments, of which a row may hold several
    patches: Array  # [n]: the latest that has ended
    held: slice | Array  # `rows`, as a slice where that spares a copy.
    used: int  # No entry is this high,
    least: int  # and no position is lower than this.


@dataclass(frozen=True)
class PrefillRows:
    """Which rows each segment of a parallel pass goes to."""

    rows: Sequence[Sequence[int]]
    lengths: Sequence[int]
    _indices: dict[int, Tensor] = field(default_factory=dict)

    def store(self, kept: Tensor, values: Tensor) -> None:
        """[n, …] into the rings [rows, slots, …]."""
        size = kept.shape[1]
        if size not in self._indices:
            parts, start = [], 0
            for rows, length in zip(self.rows, self.lengths, strict=False):
                entries = np.arange(max(length - size, 0), length)
                parts += [(np.full_like(entries, row), entries % size, start + entries) for row in rows]
                start += length
            self._indices[size] = torch.from_numpy(np.concatenate(parts, axis=1)).to(kept.device)
        into, slots, sources = self._indices[size]
        kept[into, slots] = values[sources].to(kept.dtype)


def log_softmax(logits: Array, xp: Any) -> Array:
    shifted = logits - xp.amax(logits, -1)[:, None]
    return shifted - xp.log(xp.exp(shifted).sum(-1))[:, None]
