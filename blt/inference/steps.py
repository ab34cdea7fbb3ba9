"""What the engine asks of a model: to fill rows, to close their patches, and to choose their next ids."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from blt.batch import Batch
from blt.errors import require
from blt.inference.alphabet import Alphabet
from blt.inference.rows import Row, repetition_factors
from blt.inference.running import Runner
from blt.inference.sampling import Needs, Sampler, Sampling
from blt.inference.windows import BATCH_BYTES, grouped
from blt.models.base import Model
from blt.models.cache import Members
from blt.nn.numpy_twins import NumpyArrays
from blt.nn.stepping import Array, Places, Room
from blt.patching.base import Patcher
from blt.patching.stream import PatchStream, RouterStream

# With fixed shapes, nearly all latent passes fit this many bytes for each row. The others get a whole window's.
_USUAL_PATCH = 32
_IDLE_NUMBERS = (0, 0.0, *Sampling(temperature=0).numbers)


class Steps(ABC):
    patch_cost = 0.0

    def __init__(self, alphabet: Alphabet) -> None:
        self.alphabet = alphabet

    def fill(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """Take in their windows."""

    def close(self, rows: Sequence[Row], others: Sequence[Row | None]) -> None:
        """One latent pass over all the patches that they have finished."""
        raise NotImplementedError

    def check(self, rows: Sequence[Row], needs: Needs) -> list[list[float]]:
        """The sampler's columns for the place of each of their drafts."""
        raise NotImplementedError

    @abstractmethod
    def advance(self, rows: Sequence[Row], needs: Needs, others: Sequence[Row | None]) -> list[list[float]]:
        """Add an id to each window. Returns the sampler's columns. `others` holds what is in each row."""

    def _factors(self, positions: Sequence[tuple[Row, int] | None]) -> list[np.ndarray]:
        wanted = any(each and each[0].completion.sampling.repetition_penalty != 1 for each in positions)
        return [repetition_factors(positions, self.alphabet)] if wanted else []


def _sound(results: list[list[float]]) -> list[list[float]]:
    require(
        all(-np.inf < result[1] < np.inf for result in results),
        "The model gives NaN: its weights are damaged or have diverged.",
    )
    return results


class Recomputing(Steps):
    """For a model with no cache: each step is a forward pass over the whole windows."""

    def __init__(self, model: Model, patcher: Patcher | None, alphabet: Alphabet) -> None:
        super().__init__(alphabet)
        self.model, self.patcher = model, patcher
        self.sampler = Sampler(alphabet, NumpyArrays(torch.device("cpu")))

    def advance(self, rows: Sequence[Row], needs: Needs, others: Sequence[Row | None]) -> list[list[float]]:
        batch = Batch.of_inputs([row.window.ids for row in rows]).to(self.model.device)
        output = self.model.run(self.patcher.patch(batch) if self.patcher else batch)
        logits = output.logits[batch.segments.offsets[1:] - 1].float().cpu().numpy()
        numbers, factors = (
            np.array([row.numbers(0) for row in rows]).T,
            self._factors([(row, 0) for row in rows]),
        )
        ids, columns = self.sampler(logits, numbers, factors[0] if factors else None, needs)
        for row, new_id in zip(rows, ids.tolist(), strict=True):
            row.window.ids.append(new_id)
        return _sound(np.concatenate(columns, axis=1).tolist())


class _Plan(NamedTuple):
    """What the host knows of a step's places. With fixed shapes it never changes."""

    first: int | None  # If the rows are this one and those after it.
    used: int
    least: int
    needs: Needs = Needs()


class Cached(Steps):
    def __init__(
        self, model: Model, patcher: Patcher | None, alphabet: Alphabet, room: Room, run: Runner
    ) -> None:
        super().__init__(alphabet)
        self.room, self.run, self.xp = room, run, room.arrays.xp
        self.cache = model.new_cache(room)
        own = RouterStream(self.cache) if self.cache.finds_patches else None
        self.patches = own or (PatchStream(patcher, room) if patcher else None)
        self.patch_cost, self.sampler = self.cache.patch_cost, Sampler(alphabet, room.arrays)
        self._member_counts = sorted({min(_USUAL_PATCH * room.rows, room.entries), room.entries})
        self._unmet_counts = list(self._member_counts)

    def fill(self, rows: Sequence[Row]) -> None:
        alike = defaultdict[tuple[int, ...], list[Row]](list)
        for row in rows:
            alike[tuple(row.window.ids)].append(row)
        for group in grouped(alike, BATCH_BYTES):
            batch = Batch.of_inputs(group).to(self.room.arrays.device)
            indices = [[row.index for row in alike[ids]] for ids in group]
            if self.patches:
                batch = self.patches.fill(
                    indices, batch, [[row.window for row in alike[ids]] for ids in group]
                )
            if any(len(row.window.ends) >= self.room.patches for ids in group for row in alike[ids]):
                continue  # The engine will make more room.
            self.cache.fill(indices, batch)
        for row in rows:
            row.closed = len(row.window.ends)

    def advance(self, rows: Sequence[Row], needs: Needs, others: Sequence[Row | None]) -> list[list[float]]:
        first, last, asked = rows[0].index, rows[-1].index, {row.index: row for row in rows}
        # A few rows that are not asked for cost less than gathering the keys of those that are.
        indices: Sequence[int] = range(first, last + 1) if last - first < 2 * len(rows) else list(asked)
        if self.run.has_fixed_shapes:
            indices = range(self.room.rows)
        table = [_line(index, others[index], index in asked) for index in indices]
        positions = [(row, row.drafted) if (row := asked.get(index)) else None for index in indices]
        inputs = [np.array(table).T, *self._factors(positions)]
        read = self.room.arrays.read(self.run(self._advance, inputs, self._plan(table, needs))).tolist()
        results = _sound([result for result, position in zip(read, positions, strict=True) if position])
        for row, result in zip(rows, results, strict=True):
            row.window.ids.append(int(result[0]))
        if self.patches:
            self.patches.extend([row.window for row in rows], [result[-1] for result in results])
        return results

    def check(self, rows: Sequence[Row], needs: Needs) -> list[list[float]]:
        positions, table = [(row, ahead) for row in rows for ahead in range(row.drafted)], []
        for row, ahead in positions:
            entry = len(row.window.ids) - 1 - row.drafted + ahead
            table.append((row.index, entry, bisect_right(row.window.ends, entry) - 1, 0, *row.numbers(ahead)))
        inputs = [np.array(table).T, *self._factors(positions)]
        return _sound(self.room.arrays.read(self.run(self._check, inputs, self._plan(table, needs))).tolist())

    def close(self, rows: Sequence[Row], others: Sequence[Row | None]) -> None:
        if not self.run.has_fixed_shapes:
            patches = [
                (row.index, patch) for row in rows for patch in range(row.closed, len(row.window.ends))
            ]
            members = [
                (index, entry, own)
                for own, (index, patch) in enumerate(patches)
                for entry in _entries(others[index], patch)
            ]
            self.run(self._close, [np.array(patches).T, np.array(members).T], self._plan(patches))
        else:
            for group in grouped(rows, self.room.entries, lambda row: len(_entries(row, row.closed))):
                self._close_padded(group, others)
        for row in rows:
            row.closed, row.waited = len(row.window.ends), 0

    def _close_padded(self, rows: Sequence[Row], others: Sequence[Row | None]) -> None:
        patches = [(index, row.closed if row else 0) for index, row in enumerate(others)]
        members = [(row.index, entry, row.index) for row in rows for entry in _entries(row, row.closed)]
        # The first pass runs at every size, so that no later one has to wait for a compiler.
        fitting = [count for count in self._member_counts if count >= len(members)]
        for count in [each for each in self._unmet_counts if each in fitting] or fitting[:1]:
            padded = members + [(0, 0, len(patches))] * (count - len(members))
            self.run(self._close, [np.array(patches).T, np.array(padded).T], self._plan(patches))
        self._unmet_counts = []
        for row in rows:
            row.closed += 1

    def _plan(self, table: Sequence[tuple[float, ...]], needs: Needs = Needs()) -> _Plan:  # noqa: B008
        """Each line of the table starts with a row and an entry."""
        if self.run.has_fixed_shapes:
            return _Plan(0, self.room.entries, -1, needs)
        rows, entries = [line[0] for line in table], [int(line[1]) for line in table]
        first = int(rows[0])
        is_run = rows == [*range(first, first + len(rows))]
        return _Plan(first if is_run else None, max(entries) + 1, min(entries), needs)

    # The rest runs on the device.

    def _advance(self, plan: _Plan, table: Array, factors: Array | None = None) -> Array:
        rows, entries, patches, since_reset = self.xp.asarray(table[:4], dtype=self.xp.int64)
        at = _places(plan, rows, entries, patches)
        ids, columns = self.sampler(self.cache.predict(at), table[4:], factors, plan.needs)
        following = entries + 1
        at = Places(rows, following, following, patches, at.held, plan.used + 1, plan.least + 1)
        self.cache.read(ids, at)
        if self.patches is not None and (signals := self.patches.signals(ids, at, since_reset)) is not None:
            columns.append(signals[:, None])
        return self._joined(columns)

    def _check(self, plan: _Plan, table: Array, factors: Array | None = None) -> Array:
        at = _places(plan, *self.xp.asarray(table[:3], dtype=self.xp.int64))
        return self._joined(self.sampler(self.cache.predict(at), table[4:], factors, plan.needs)[1])

    def _close(self, plan: _Plan, patches: Array, members: Array) -> None:
        (rows, entries), count = patches, patches.shape[1] + self.run.has_fixed_shapes
        self.cache.close(
            _places(plan, rows, entries, entries), Members(members[0], members[1], members[2], count)
        )

    def _joined(self, columns: list[Array]) -> Array:
        return self.xp.concatenate([self.xp.asarray(each, dtype=self.xp.float64) for each in columns], axis=1)


def _places(plan: _Plan, rows: Array, entries: Array, patches: Array) -> Places:
    held = rows if plan.first is None else slice(plan.first, plan.first + len(rows))
    return Places(rows, entries, entries, patches, held, plan.used, plan.least)


def _line(index: int, row: Row | None, is_asked: bool) -> tuple[float, ...]:
    """A row that is not asked for takes a step too, which its next true one overwrites."""
    if row is None:
        return index, 0, 0, 0, *_IDLE_NUMBERS
    window, numbers = row.window, row.numbers(row.drafted) if is_asked else _IDLE_NUMBERS
    return index, len(window.ids) - 1, row.closed - 1, len(window.ids) - window.resets[-1], *numbers


def _entries(row: Row | None, patch: int) -> range:
    assert row
    return range(row.window.ends[patch - 1] + 1, row.window.ends[patch] + 1)
