"""Rows on a fixed grid over a store, their order, and batches as a pure function of the seed and the step."""

import random
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch

from blt.batch import Batch, Segment, Segments
from blt.config.plugins import Plugin
from blt.data.frozen_store import FrozenStore
from blt.data.store import ByteStore
from blt.data.transforms import built, transformed
from blt.errors import require

_MASK = 2**64 - 1
_BLOCKS_IN_A_GROUP = 256
_BLOCKS_IN_A_STORE = 8192
_MAX_BLOCK_POSITIONS = 2**20
_QUOTA_PERIOD = 10_000


def _mix(*values: int) -> int:
    state = 0
    for value in values:
        state = (state ^ value) * 0x9E3779B97F4A7C15 + 0x632BE59BD9B4E019 & _MASK
        state = (state ^ state >> 31) * 0xBF58476D1CE4E5B9 & _MASK
        state ^= state >> 29
    return state


def permute(index: int, size: int, key: int) -> int:
    """A keyed permutation of range(size): a Feistel network, applied again until it lands in range."""
    half = ((size - 1).bit_length() + 1) // 2
    low = (1 << half) - 1
    while True:
        left, right = index >> half, index & low
        for round_ in range(4):
            left, right = right, left ^ _mix(key + round_, right) & low
        if (index := left << half | right) < size:
            return index


@dataclass(frozen=True)
class RowOrder:
    """Each pass permutes blocks of rows, then the rows within each group of blocks.

    So a short run touches few blocks, and only those need entropies.
    """

    rows: int
    context: int
    seed: int

    @property
    def block_rows(self) -> int:
        return max(min(self.rows // _BLOCKS_IN_A_STORE, _MAX_BLOCK_POSITIONS // self.context), 1)

    def row(self, draw: int) -> int:
        """The row that is read `draw`-th."""
        sweep, index = divmod(draw, self.rows)
        group_rows = self.block_rows * _BLOCKS_IN_A_GROUP
        group, within = divmod(index, group_rows)
        size = min(group_rows, self.rows - group * group_rows)
        index = group * group_rows + permute(within, size, _mix(self.seed, sweep, group + 1))
        slot, offset = divmod(index, self.block_rows)
        return self._block(slot, sweep) * self.block_rows + offset

    def blocks(self, draws: int) -> list[int]:
        """The blocks that the first `draws` rows lie in, and at most a group's worth more."""
        if self.block_rows == 1:
            return sorted(self.row(draw) for draw in range(min(draws, self.rows)))
        groups = -(-draws // (self.block_rows * _BLOCKS_IN_A_GROUP))
        slots = min(groups * _BLOCKS_IN_A_GROUP, -(-self.rows // self.block_rows))
        return sorted(self._block(slot, 0) for slot in range(slots))

    def _block(self, slot: int, sweep: int) -> int:
        whole = self.rows // self.block_rows  # A shorter last block stays last.
        return permute(slot, whole, _mix(self.seed, sweep, 0)) if slot < whole else slot


class Quota:
    """Deals rows to sources in a fixed, evenly spread pattern."""

    def __init__(self, weights: Sequence[float]) -> None:
        self.shares = [round(weight / sum(weights) * _QUOTA_PERIOD) for weight in weights]
        require(all(self.shares), f"Each source's weight must be at least 1/{_QUOTA_PERIOD} of the total.")
        turns = [
            ((turn + 0.5) / share, source, turn)
            for source, share in enumerate(self.shares)
            for turn in range(share)
        ]
        self.pattern = [(source, turn) for _, source, turn in sorted(turns)]

    def draw(self, index: int) -> tuple[int, int]:
        """The source of the run's `index`-th row, and how many rows that source gave before."""
        periods, within = divmod(index, len(self.pattern))
        source, turn = self.pattern[within]
        return source, periods * self.shares[source] + turn

    def draws(self, rows: int) -> list[int]:
        """How many of the run's first `rows` each source gives."""
        periods, within = divmod(rows, len(self.pattern))
        counts = [periods * share for share in self.shares]
        for source, _ in self.pattern[:within]:
            counts[source] += 1
        return counts


class RowValues(Protocol):
    def row(self, row: int) -> np.ndarray:
        """A value for each position of a grid's row."""


class Grid:
    """A store cut into rows of `context` positions; or of as many documents as fit, if they must stay whole."""

    def __init__(self, store: ByteStore, context: int, seed: int, transforms: Sequence[Plugin] = ()) -> None:
        self.store, self.context, self.seed = store, context, seed
        self.transforms = built(transforms)
        require(
            not (transforms and "byte" in store.label_units),
            "data.transforms cannot change a text that has a tag for each byte.",
        )
        starts = store.document_starts() if store.keeps_whole else None
        # Labelled files are often sorted by label, so their rows are packed in another order.
        self._shuffled = None
        if starts is not None and store.label_names:
            order = np.argsort(_mix(np.arange(len(starts) - 1, dtype=np.uint64)))  # type: ignore[arg-type]
            self._shuffled = starts[order], (starts := np.append(0, np.diff(starts)[order].cumsum()))
        self._edges = None if starts is None else _pack_whole(starts, context)
        self.rows = len(self._edges) - 1 if self._edges else -(-len(store) // context)
        self.order = RowOrder(self.rows, context, seed)

    def edge(self, row: int) -> int:
        """The position at which `row` starts."""
        row = min(row, self.rows)
        return self._edges[row] if self._edges else min(row * self.context, len(self.store))

    def segments(self, row: int, epoch: int = 0) -> list[Segment]:
        spans = [(self.edge(row), self.edge(row + 1))]
        if self._shuffled:
            in_store, in_rows = self._shuffled
            spans = [
                (start, start + 1) for start in in_store[slice(*in_rows.searchsorted(spans[0]))].tolist()
            ]
        segments = [segment for span in spans for segment in self.store.segments(*span)]
        if not self.transforms:
            return segments
        rng = random.Random(f"{self.seed} {self.store.digest} {row} {epoch}")
        return transformed(segments, self.transforms, rng, self.context)

    def block(self, block: int) -> range:
        size = self.order.block_rows
        return range(block * size, min((block + 1) * size, self.rows))


def _pack_whole(document_starts: np.ndarray, context: int) -> list[int]:
    edges = [0]
    while edges[-1] < document_starts[-1]:
        edges.append(int(document_starts[document_starts.searchsorted(edges[-1] + context, "right") - 1]))
        assert edges[-1] > edges[-2], "the store holds no such document longer than the context"
    return edges


@dataclass(frozen=True)
class Start:
    """Where a run that continues another began to read this data."""

    row: int = 0  # Of the run.
    draws: Sequence[int] = ()  # The rows that each source had given by then.


class Mixture:
    """The endless sequence of rows that a run reads."""

    def __init__(
        self,
        grids: Sequence[Grid],
        weights: Sequence[float],
        entropies: Sequence[RowValues] = (),
        start: Start = Start(),
    ) -> None:
        self.grids, self.weights, self.entropies, self.start = grids, weights, entropies, start
        self.quota, self._drawn = Quota(weights), start.draws or [0] * len(grids)
        self.frozen: FrozenStore | None = None

    def with_entropies(self, entropies: Sequence[RowValues]) -> "Mixture":
        return Mixture(self.grids, self.weights, entropies, self.start)

    def with_frozen(self, store: FrozenStore) -> "Mixture":
        """A row then has the same transforms in every epoch, since it is stored once."""
        mixture = copy(self)
        mixture.frozen = store
        return mixture

    def first_rows(self, rows: range) -> Batch:
        """Counted from the start of this data."""
        return self.batch(range(self.start.row + rows.start, self.start.row + rows.stop))

    def draws(self, rows: int) -> list[int]:
        """How many of the run's first `rows` each source gives."""
        own = self.quota.draws(max(rows - self.start.row, 0))
        return [before + count for before, count in zip(self._drawn, own, strict=True)]

    def batch(self, indices: range) -> Batch:
        if not indices:
            return Batch.filler()
        draws = [self.quota.draw(index - self.start.row) for index in indices]
        rows = [(source, self.grids[source].order.row(self._drawn[source] + draw)) for source, draw in draws]
        epochs = (
            0 if self.frozen else (self._drawn[source] + draw) // self.grids[source].rows
            for source, draw in draws
        )
        by_row = [
            self.grids[source].segments(row, epoch) for (source, row), epoch in zip(rows, epochs, strict=True)
        ]
        batch = Batch.pack([segment for segments in by_row for segment in segments])
        batch = replace(batch, rows=Segments.of([sum(map(len, segments)) for segments in by_row]))
        kept = [found for row in by_row if self.frozen and (found := self.frozen.values(row))]
        if len(kept) == len(rows):
            batch = replace(
                batch, stored={name: torch.cat([each[name] for each in kept]) for name in kept[0]}
            )
        if not self.entropies:
            return batch
        stored = np.concatenate([self.entropies[source].row(row) for source, row in rows])
        return batch.with_entropies(torch.from_numpy(stored).float())

    def passes(self, rows: int) -> list[float]:
        """How often the run's first `rows` go over each source."""
        return [draws / grid.rows for draws, grid in zip(self.draws(rows), self.grids, strict=True)]


@dataclass(frozen=True)
class StepShape:
    """How a step's rows are shared out. Which rows they are does not depend on it."""

    rows: int
    accumulation: int = 1
    ranks: int = 1

    @classmethod
    def fitting(cls, rows: int, max_rows_per_pass: int, ranks: int = 1) -> "StepShape":
        return cls(rows, -(-rows // (ranks * max_rows_per_pass)), ranks)

    def indices(self, micro_step: int, rank: int, rows_before: Callable[[int], int] | None = None) -> range:
        """The run's rows for one forward pass on one rank. A short rank gets none.

        `rows_before` tells where each step starts, if some have fewer rows.
        """
        step, turn = divmod(micro_step, self.accumulation)
        parts, part = self.accumulation * self.ranks, turn * self.ranks + rank
        first, stop = (rows_before(each) if rows_before else each * self.rows for each in (step, step + 1))
        return range(first + part * (stop - first) // parts, first + (part + 1) * (stop - first) // parts)
