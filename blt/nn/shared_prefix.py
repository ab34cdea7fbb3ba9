"""Segments that begin alike, as the choices of a question do, with what they share worked out once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from blt.batch import Batch, PatchLayout, Segments, on_host

_LEAST_SAVED = 0.1  # Of a batch's positions. For less, sharing costs more than it spares.
# For each segment: itself, an earlier one in this list, and how many first positions it takes from that one.
Lineage = Sequence[tuple[int, int, int]]


@dataclass(frozen=True)
class SharedPrefixes(Segments):
    """What is left of each of the `whole` segments once its shared start is gone. Positions are those in the whole."""

    whole: Segments
    kept: Tensor  # [n]: each position's place in the whole
    sources: Tensor  # [whole n]: the position that stands for each of the whole's

    @classmethod
    def among(cls, whole: Segments, lineage: Lineage) -> Self:
        offsets, lengths = np.cumsum([0, *whole.lengths]), list(whole.lengths)
        origins = np.arange(offsets[-1])
        for segment, parent, shared in lineage:
            origins[offsets[segment] :][:shared] = origins[offsets[parent] :][:shared]
            lengths[segment] -= shared
        kept, sources = (
            torch.from_numpy(each).to(whole.positions.device)
            for each in np.unique(origins, return_inverse=True)
        )
        rest = Segments.of(lengths, kept.device)
        return cls(rest.lengths, rest.offsets, whole.positions[kept], whole, kept, sources)

    def recent(self, values: Tensor, count: int) -> Tensor:
        return self.on_whole(lambda values, whole: whole.recent(values, count), values)

    def on_whole(self, compute: Callable[[Tensor, Segments], Tensor], values: Tensor) -> Tensor:
        return compute(values[self.sources], self.whole)[self.kept]

    def spread(self, reach: int | None) -> tuple[Tensor, Segments, Tensor]:
        """Plain segments, each with the shared positions within `reach` before its own.

        Returns the positions that they are made of, the segments, and where each one's own positions lie in them.
        """
        pairs = zip(self.whole.lengths, self.lengths, strict=True)
        lengths = [min(whole, own + (reach or whole) - 1) if own else 0 for whole, own in pairs]
        made_of = self.sources[_last(self.whole.lengths, lengths, self.kept.device)]
        segments = Segments.of([each for each in lengths if each], self.kept.device)
        return made_of, segments, _last(lengths, self.lengths, self.kept.device)


def _last(lengths: Sequence[int], counts: Sequence[int], device: torch.device) -> Tensor:
    """The indices of the last `counts` positions of each segment."""
    skipped = np.cumsum(lengths) - np.cumsum(counts)
    return torch.from_numpy(np.arange(sum(counts)) + np.repeat(skipped, counts)).to(device)


def share_prefixes(batch: Batch) -> tuple[Batch, Tensor | slice]:
    """A batch without the starts that several segments share, and where each of the old one's positions is in it."""
    if len(batch.segments.lengths) < 2:
        return batch, slice(None)
    cuts, layout = np.cumsum(batch.segments.lengths)[:-1], batch.patches
    ends = np.split(np.ones(len(batch), bool) if layout is None else layout.ends.cpu().numpy(), cuts)
    lineage = _lineage(np.split(on_host(batch.inputs).numpy(), cuts), ends)
    if sum(shared for _, _, shared in lineage) < _LEAST_SAVED * len(batch):
        return batch, slice(None)
    shared = SharedPrefixes.among(batch.segments, lineage)
    kept = shared.kept
    if layout is not None:
        slots = SharedPrefixes.among(
            layout.segments,
            [(segment, parent, int(ends[segment][:shared].sum())) for segment, parent, shared in lineage],
        )
        own, read = (slots.sources[each[kept]] for each in (layout.own, layout.read))
        layout = PatchLayout(layout.ends[kept], own, read, slots, sum(slots.lengths[:-1]))
    entropies = None if batch.entropies is None else batch.entropies[kept]
    parts = (batch.inputs[kept], batch.targets[kept], batch.scored[kept], shared, entropies, layout)
    return Batch(*parts), shared.sources


def _lineage(inputs: list[np.ndarray], ends: list[np.ndarray]) -> Lineage:
    """In sorted order, a segment shares most with the one before it. What it shares must be whole patches."""
    order, lineage = sorted(range(len(inputs)), key=lambda index: inputs[index].tobytes()), []
    for parent, segment in pairwise(order):
        size = min(len(inputs[parent]), len(inputs[segment]))
        same = (inputs[parent][:size] == inputs[segment][:size]) & (
            ends[parent][:size] == ends[segment][:size]
        )
        (possible,) = (np.logical_and.accumulate(same) & ends[segment][:size]).nonzero()
        lineage.append((segment, parent, int(possible[-1]) + 1 if len(possible) else 0))
    return lineage
