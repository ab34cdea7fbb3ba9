"""Patching during generation, a few bytes at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from blt.batch import Batch, Segments
from blt.models.byte_lm import ByteLM
from blt.patching.base import Patcher
from blt.patching.entropy_pass import NEWLINE, EntropyPass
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
        self.entropy = patcher.entropy_pass()
        model = self.entropy.model if self.entropy else None
        has_cache = isinstance(model, ByteLM) and not model.why_uncached()
        self.cache = (
            model.new_cache(rows, capacity, slack) if isinstance(model, ByteLM) and has_cache else None
        )

    def fill(self, row: int, batch: Batch) -> Tensor:
        """Start the row afresh. Returns its patch ends."""
        state = self.rows[row] = _Row(batch.inputs.tolist())
        if self.entropy:
            segments = self.entropy.segments(batch)
            if self.cache:
                entropies = entropy_of(self.cache.fill(row, replace(batch, segments=segments)))
            else:
                entropies = self.entropy(batch)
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
        tails = self._tails(states)
        ends = self.patcher(tails).tolist()
        new_ends = [ends[stop - count : stop] for stop in tails.segments.offsets.tolist()[1:]]
        for state, each in zip(states, new_ends, strict=True):
            state.patch_ends += [index for index, ended in enumerate(each, len(state.ids) - count) if ended]
        return new_ends

    def rewind(self, row: int, count: int) -> None:
        state = self.rows[row]
        length = len(state.ids) - count
        del state.ids[length:], state.entropies[length:], state.line_positions[length:]
        while state.patch_ends[-1] >= length:
            state.patch_ends.pop()
        if self.cache:
            self.cache.rewind(row, count)

    def _tails(self, states: list[_Row]) -> Batch:
        # A segment's first position always ends a patch, so a row can be shown from its latest end on.
        starts = [state.patch_ends[-1] * self.patcher.forgets_finished_patches for state in states]
        tails = list(zip(states, starts, strict=True))
        inputs = torch.tensor(
            [each for state, start in tails for each in state.ids[start:]], device=self.device
        )
        entropies = [each for state, start in tails for each in state.entropies[start:]]
        return Batch(
            inputs,
            targets=inputs,
            scored=inputs < 0,
            segments=Segments.of([len(state.ids) - start for state, start in tails], self.device),
            entropies=torch.tensor(entropies, device=self.device) if entropies else None,
        )

    def _add_entropies(self, entropy: EntropyPass, rows: Sequence[int], ids: list[list[int]]) -> None:
        states, count = [self.rows[row] for row in rows], len(ids[0])
        resets = entropy.reset_at_newline
        for state, new in zip(states, ids, strict=True):
            for new_id in new:
                state.line_positions.append(
                    0 if resets and new_id == NEWLINE else state.line_positions[-1] + 1
                )
        if self.cache:
            positions = [state.line_positions[-count:] for state in states] if resets else None
            entropies = list(entropy_of(self.cache.extend(rows, ids, positions=positions)).view(-1, count))
        else:
            # A table needs only the byte before, and a model with no cache the whole window.
            batch = Batch.of_inputs([state.ids[0 if entropy.model else -count - 1 :] for state in states])
            entropies = [
                part[-count:] for part in entropy(batch.to(self.device)).split(batch.segments.lengths)
            ]
        for state, values in zip(states, entropies, strict=True):
            state.entropies += values.tolist()
