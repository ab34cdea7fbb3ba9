"""Patching during generation, a few bytes at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from blt.batch import Batch
from blt.models.byte_lm import ByteLM
from blt.patching.base import Patcher
from blt.patching.entropy import NEWLINE, EntropyPatcher
from blt.patching.rules import entropy_of


@dataclass
class _Row:
    ids: list[int] = field(default_factory=list)
    entropies: list[float] = field(default_factory=list)
    line_positions: list[int] = field(default_factory=list)  # Since the entropy model's last reset.
    patch_ends: list[int] = field(default_factory=list)


class PatchStream:
    def __init__(self, patcher: Patcher, rows: int, capacity: int, slack: int, device: torch.device) -> None:
        self.patcher, self.device = patcher, device
        self.rows = [_Row() for _ in range(rows)]
        self.entropy = patcher if isinstance(patcher, EntropyPatcher) else None
        source = self.entropy.source if self.entropy else None
        self.cache = source.new_cache(rows, capacity, slack) if isinstance(source, ByteLM) else None

    def fill(self, row: int, batch: Batch) -> Tensor:
        """Start the row afresh. Returns its patch ends."""
        state = self.rows[row] = _Row(batch.inputs.tolist())
        if self.entropy:
            segments = self.entropy.model_segments(batch)
            if self.cache:
                entropies = entropy_of(self.cache.fill(row, replace(batch, segments=segments)))
            else:
                entropies = self.entropy.entropies(batch)
            state.entropies, state.line_positions = entropies.tolist(), segments.positions.tolist()
            batch = batch.with_entropies(entropies)
        ends = self.patcher(batch)
        state.patch_ends = ends.nonzero()[:, 0].tolist()
        return ends

    def extend(self, rows: Sequence[int], ids: list[list[int]]) -> list[list[bool]]:
        """Add as many ids to each of `rows`. Returns whether each ends a patch."""
        states, count = [self.rows[row] for row in rows], len(ids[0])
        for state, new in zip(states, ids, strict=True):
            state.ids += new
        if self.entropy:
            self._add_entropies(self.entropy, rows, ids)
            for state in states:
                for index in range(len(state.ids) - count, len(state.ids)):
                    if self.entropy.is_complete(state.entropies[state.patch_ends[-1] : index + 1]):
                        state.patch_ends.append(index)
        else:
            self._cut_tails(states, count)
        return [
            [index in state.patch_ends[-count:] for index in range(len(state.ids) - count, len(state.ids))]
            for state in states
        ]

    def rewind(self, row: int, count: int) -> None:
        state = self.rows[row]
        length = len(state.ids) - count
        del state.ids[length:], state.entropies[length:], state.line_positions[length:]
        while state.patch_ends[-1] >= length:
            state.patch_ends.pop()
        if self.cache:
            self.cache.rewind(row, count)

    def _cut_tails(self, states: list[_Row], count: int) -> None:
        # A segment's first position always ends a patch, so a row can be shown from its latest end on.
        forgets = self.patcher.forgets_finished_patches
        tails = Batch.of_inputs([state.ids[state.patch_ends[-1] if forgets else 0 :] for state in states])
        ends = self.patcher(tails.to(self.device)).tolist()
        for state, stop in zip(states, tails.segments.offsets[1:].tolist(), strict=True):
            new_ends = enumerate(ends[stop - count : stop], len(state.ids) - count)
            state.patch_ends += [index for index, ended in new_ends if ended]

    def _add_entropies(self, patcher: EntropyPatcher, rows: Sequence[int], ids: list[list[int]]) -> None:
        states, count = [self.rows[row] for row in rows], len(ids[0])
        resets = patcher.config.reset_at_newline
        for state, new in zip(states, ids, strict=True):
            for new_id in new:
                state.line_positions.append(
                    0 if resets and new_id == NEWLINE else state.line_positions[-1] + 1
                )
        if self.cache:
            positions = [state.line_positions[-count:] for state in states] if resets else None
            entropies = entropy_of(self.cache.extend(rows, ids, positions=positions)).view(-1, count)
        else:
            with_previous = Batch.of_inputs([state.ids[-count - 1 :] for state in states])
            entropies = patcher.entropies(with_previous.to(self.device)).view(-1, count + 1)[:, 1:]
        for state, values in zip(states, entropies.tolist(), strict=True):
            state.entropies += values
