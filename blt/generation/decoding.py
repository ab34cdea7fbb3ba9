"""What the engine asks of a model, cached or not: to prefill rows, close their patches and choose their next ids."""

from abc import ABC, abstractmethod
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from blt.batch import Batch
from blt.data.windows import BATCH_BYTES, grouped
from blt.errors import GIVES_NAN, require
from blt.generation.patch_ends import PatchStream, RouterStream
from blt.generation.running import RunningRequest, adjustments
from blt.generation.sampling import Alphabet, Sampler, SamplerFeatures, Sampling
from blt.models.base import Model
from blt.models.cache import PatchBytes
from blt.nn.cache import Array, ArrayBackend, CacheSize, StepPositions
from blt.nn.numpy_twins import NumpyBackend
from blt.patching.base import Patcher

# A step takes arrays from the host, and then a plain value that says how large they are and what is asked for.
Step = Callable[..., Any]
# With fixed shapes, nearly all latent passes fit this many bytes for each row. The others get a whole window's.
_USUAL_PATCH = 32
_IDLE_NUMBERS = (0, 0.0, *Sampling(temperature=0).numbers)


class StepRunner:
    has_fixed_shapes = False

    def __init__(self, arrays: ArrayBackend) -> None:
        self.arrays = arrays

    def __call__(self, step: Step, inputs: Sequence[np.ndarray], shape: Hashable) -> Array:
        return step(shape, *map(self.arrays.of, inputs))


class FixedShapeRunner(StepRunner):
    has_fixed_shapes = True

    def __init__(self, arrays: ArrayBackend, compiles: bool, captures: bool) -> None:
        super().__init__(arrays)
        self.compiles, self.captures = compiles, captures
        self._compiled: dict[Step, Step] = {}
        self._graphs: dict[Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], Tensor]] = {}

    def __call__(self, step: Step, inputs: Sequence[np.ndarray], shape: Hashable) -> Array:
        if not self.captures:
            return self._run(step, shape, [*map(self.arrays.of, inputs)])
        key = (step, shape, *(each.shape for each in inputs))
        if key not in self._graphs:
            self._graphs[key] = self._capture(step, shape, [*map(self.arrays.of, inputs)])
        graph, buffers, result = self._graphs[key]
        for buffer, values in zip(buffers, inputs, strict=True):
            buffer.copy_(torch.from_numpy(values), non_blocking=True)
        graph.replay()
        return result

    def _run(self, step: Step, shape: Hashable, inputs: list[Tensor]) -> Any:
        if not self.compiles:
            return step(shape, *inputs)
        if step not in self._compiled:
            self._compiled[step] = torch.compile(step, fullgraph=True, dynamic=False)
        # Each size of cache and each mix of options is a graph, and torch allows only eight.
        with torch._dynamo.config.patch(recompile_limit=256):
            return self._compiled[step](shape, *inputs)

    def _capture(self, step: Step, shape: Hashable, buffers: list[Tensor]) -> Any:
        """A first run sets up kernels and constants. It does no harm, since a step can be repeated."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.arrays.device):
            self._run(step, shape, buffers)
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                result = self._run(step, shape, buffers)
        return graph, buffers, result


class Decoding(ABC):
    patch_cost = 0.0

    def __init__(self, alphabet: Alphabet) -> None:
        self.alphabet = alphabet

    def prefill(self, rows: Sequence[RunningRequest]) -> None:  # noqa: B027
        """Take in their windows."""

    def close(self, rows: Sequence[RunningRequest], others: Sequence[RunningRequest | None]) -> None:
        """One latent pass over all the patches that they have finished."""
        raise NotImplementedError

    def check(self, rows: Sequence[RunningRequest], features: SamplerFeatures) -> list[list[float]]:
        """The sampler's columns for the place of each of their drafts."""
        raise NotImplementedError

    @abstractmethod
    def advance(
        self,
        rows: Sequence[RunningRequest],
        features: SamplerFeatures,
        others: Sequence[RunningRequest | None],
        logits: np.ndarray | None = None,
    ) -> list[list[float]]:
        """Add an id to each window. Returns the sampler's columns. `others` holds what is in each row.

        `logits` take the place of the model's, if `predict` has run already.
        """

    @abstractmethod
    def predict(self, rows: Sequence[RunningRequest], others: Sequence[RunningRequest | None]) -> np.ndarray:
        """[rows, ids]: the logits, for the host."""


def _sound(results: list[list[float]]) -> list[list[float]]:
    require(
        all(-np.inf < result[1] < np.inf for result in results),
        "The options rule out every id that could come next."
        if any(result[1] == -np.inf for result in results)
        else GIVES_NAN,
    )
    return results


class UncachedDecoding(Decoding):
    """For a model with no cache: each step is a forward pass over the whole windows."""

    def __init__(self, model: Model, patcher: Patcher | None, alphabet: Alphabet) -> None:
        super().__init__(alphabet)
        self.model, self.patcher = model, patcher
        self.sampler = Sampler(alphabet, NumpyBackend(torch.device("cpu")))

    def advance(
        self,
        rows: Sequence[RunningRequest],
        features: SamplerFeatures,
        others: Sequence[RunningRequest | None],
        logits: np.ndarray | None = None,
    ) -> list[list[float]]:
        logits = self.predict(rows, others) if logits is None else logits
        numbers = np.array([row.numbers(0) for row in rows]).T
        adjusted = adjustments([(row, 0) for row in rows], self.alphabet, logits)
        ids, columns = self.sampler(logits, numbers, adjusted[0] if adjusted else None, features)
        for row, new_id in zip(rows, ids.tolist(), strict=True):
            row.window.ids.append(new_id)
        return _sound(np.concatenate(columns, axis=1).tolist())

    def predict(self, rows: Sequence[RunningRequest], others: Sequence[RunningRequest | None]) -> np.ndarray:
        batch = Batch.of_inputs([row.window.ids for row in rows]).to(self.model.device)
        output = self.model.run(self.patcher.patch(batch) if self.patcher else batch)
        return output.logits[batch.segments.offsets[1:] - 1].float().cpu().numpy()


class _StepShape(NamedTuple):
    """What the host knows of a step's places. With fixed shapes it never changes."""

    first: int | None  # If the rows are this one and those after it.
    used: int
    least: int
    features: SamplerFeatures = SamplerFeatures()


class CachedDecoding(Decoding):
    def __init__(
        self, model: Model, patcher: Patcher | None, alphabet: Alphabet, capacity: CacheSize, run: StepRunner
    ) -> None:
        super().__init__(alphabet)
        self.capacity, self.run, self.xp = capacity, run, capacity.arrays.xp
        self.cache = model.new_cache(capacity)
        own = RouterStream(self.cache) if self.cache.finds_patches else None
        self.patches = own or (PatchStream(patcher, capacity) if patcher else None)
        self.patch_cost, self.sampler = self.cache.patch_cost, Sampler(alphabet, capacity.arrays)
        self._member_counts = sorted({min(_USUAL_PATCH * capacity.rows, capacity.entries), capacity.entries})
        self._unmet_counts = list(self._member_counts)

    def prefill(self, rows: Sequence[RunningRequest]) -> None:
        alike = defaultdict[tuple[int, ...], list[RunningRequest]](list)
        for row in rows:
            alike[tuple(row.window.ids)].append(row)
        for group in grouped(alike, BATCH_BYTES):
            batch = Batch.of_inputs(group).to(self.capacity.arrays.device)
            indices = [[row.index for row in alike[ids]] for ids in group]
            if self.patches:
                batch = self.patches.prefill(
                    indices, batch, [[row.window for row in alike[ids]] for ids in group]
                )
            if any(len(row.window.ends) >= self.capacity.patches for ids in group for row in alike[ids]):
                continue  # The engine will make more room.
            self.cache.prefill(indices, batch)
        for row in rows:
            row.closed = len(row.window.ends)

    def advance(
        self,
        rows: Sequence[RunningRequest],
        features: SamplerFeatures,
        others: Sequence[RunningRequest | None],
        logits: np.ndarray | None = None,
    ) -> list[list[float]]:
        table, positions = self._table(rows, others)
        if logits is None:
            inputs = [np.array(table).T, *adjustments(positions, self.alphabet)]
        else:
            given = np.zeros((len(table), logits.shape[1]), np.float32)
            given[[bool(each) for each in positions]] = logits
            inputs = [
                np.array(table).T,
                *(adjustments(positions, self.alphabet, given) or [0 * given[None]]),
                given,
            ]
        read = self.capacity.arrays.read(
            self.run(self._advance, inputs, self._shape(table, features))
        ).tolist()
        results = _sound([result for result, position in zip(read, positions, strict=True) if position])
        for row, result in zip(rows, results, strict=True):
            row.window.ids.append(int(result[0]))
        if self.patches:
            self.patches.extend([row.window for row in rows], [result[-1] for result in results])
        return results

    def predict(self, rows: Sequence[RunningRequest], others: Sequence[RunningRequest | None]) -> np.ndarray:
        table, positions = self._table(rows, others)
        logits = self.capacity.arrays.read(self.run(self._predict, [np.array(table).T], self._shape(table)))
        return logits[[bool(each) for each in positions]]

    def _table(
        self, rows: Sequence[RunningRequest], others: Sequence[RunningRequest | None]
    ) -> tuple[list[tuple[float, ...]], list[tuple[RunningRequest, int] | None]]:
        """A step's lines. Beside each is its row and how far ahead that is, if it is one of `rows`."""
        first, last, asked = rows[0].index, rows[-1].index, {row.index: row for row in rows}
        # A few rows that are not asked for cost less than gathering the keys of those that are.
        indices: Sequence[int] = range(first, last + 1) if last - first < 2 * len(rows) else list(asked)
        if self.run.has_fixed_shapes:
            indices = range(self.capacity.rows)
        table = [_line(index, others[index], index in asked) for index in indices]
        return table, [(row, row.drafted) if (row := asked.get(index)) else None for index in indices]

    def check(self, rows: Sequence[RunningRequest], features: SamplerFeatures) -> list[list[float]]:
        positions, table = [(row, ahead) for row in rows for ahead in range(row.drafted)], []
        for row, ahead in positions:
            entry = len(row.window.ids) - 1 - row.drafted + ahead
            table.append((row.index, entry, bisect_right(row.window.ends, entry) - 1, 0, *row.numbers(ahead)))
        inputs = [np.array(table).T, *adjustments(positions, self.alphabet)]
        return _sound(
            self.capacity.arrays.read(self.run(self._check, inputs, self._shape(table, features))).tolist()
        )

    def close(self, rows: Sequence[RunningRequest], others: Sequence[RunningRequest | None]) -> None:
        if not self.run.has_fixed_shapes:
            patches = [
                (row.index, patch) for row in rows for patch in range(row.closed, len(row.window.ends))
            ]
            patch_bytes = [
                (index, entry, own)
                for own, (index, patch) in enumerate(patches)
                for entry in _entries(others[index], patch)
            ]
            self.run(self._close, [np.array(patches).T, np.array(patch_bytes).T], self._shape(patches))
        else:
            for group in grouped(rows, self.capacity.entries, lambda row: len(_entries(row, row.closed))):
                self._close_padded(group, others)
        for row in rows:
            row.closed, row.waited = len(row.window.ends), 0

    def _close_padded(self, rows: Sequence[RunningRequest], others: Sequence[RunningRequest | None]) -> None:
        patches = [(index, row.closed if row else 0) for index, row in enumerate(others)]
        patch_bytes = [(row.index, entry, row.index) for row in rows for entry in _entries(row, row.closed)]
        # The first pass runs at every size, so that no later one has to wait for a compiler.
        fitting = [count for count in self._member_counts if count >= len(patch_bytes)]
        for count in [each for each in self._unmet_counts if each in fitting] or fitting[:1]:
            padded = patch_bytes + [(0, 0, len(patches))] * (count - len(patch_bytes))
            self.run(self._close, [np.array(patches).T, np.array(padded).T], self._shape(patches))
        self._unmet_counts = []
        for row in rows:
            row.closed += 1

    def _shape(
        self,
        table: Sequence[tuple[float, ...]],
        features: SamplerFeatures = SamplerFeatures(),  # noqa: B008
    ) -> _StepShape:
        """Each line of the table starts with a row and an entry."""
        if self.run.has_fixed_shapes:
            return _StepShape(0, self.capacity.entries, -1, features)
        rows, entries = [line[0] for line in table], [int(line[1]) for line in table]
        first = int(rows[0])
        is_run = rows == [*range(first, first + len(rows))]
        return _StepShape(first if is_run else None, max(entries) + 1, min(entries), features)

    # The rest runs on the device.

    def _predict(self, shape: _StepShape, table: Array) -> Array:
        at = _places(shape, *self.xp.asarray(table[:3], dtype=self.xp.int64))
        return self.xp.asarray(self.cache.predict(at), dtype=self.xp.float32)

    def _advance(
        self, shape: _StepShape, table: Array, adjusted: Array | None = None, logits: Array | None = None
    ) -> Array:
        rows, entries, patches, since_reset = self.xp.asarray(table[:4], dtype=self.xp.int64)
        at = _places(shape, rows, entries, patches)
        logits = self.cache.predict(at) if logits is None else logits
        ids, columns = self.sampler(logits, table[4:], adjusted, shape.features)
        following = entries + 1
        at = StepPositions(rows, following, following, patches, at.held, shape.used + 1, shape.least + 1)
        self.cache.read(ids, at)
        if self.patches is not None and (signals := self.patches.signals(ids, at, since_reset)) is not None:
            columns.append(signals[:, None])
        return self._joined(columns)

    def _check(self, shape: _StepShape, table: Array, adjusted: Array | None = None) -> Array:
        return self._joined(self.sampler(self._predict(shape, table), table[4:], adjusted, shape.features)[1])

    def _close(self, shape: _StepShape, patches: Array, patch_bytes: Array) -> None:
        (rows, entries), count = patches, patches.shape[1] + self.run.has_fixed_shapes
        self.cache.close(
            _places(shape, rows, entries, entries),
            PatchBytes(patch_bytes[0], patch_bytes[1], patch_bytes[2], count),
        )

    def _joined(self, columns: list[Array]) -> Array:
        return self.xp.concatenate([self.xp.asarray(each, dtype=self.xp.float64) for each in columns], axis=1)


def _places(shape: _StepShape, rows: Array, entries: Array, patches: Array) -> StepPositions:
    held = rows if shape.first is None else slice(shape.first, shape.first + len(rows))
    return StepPositions(rows, entries, entries, patches, held, shape.used, shape.least)


def _line(index: int, row: RunningRequest | None, is_asked: bool) -> tuple[float, ...]:
    """A row that is not asked for takes a step too, which its next true one overwrites."""
    if row is None:
        return index, 0, 0, 0, *_IDLE_NUMBERS
    window, numbers = row.window, row.numbers(row.drafted) if is_asked else _IDLE_NUMBERS
    return index, len(window.ids) - 1, row.closed - 1, len(window.ids) - window.resets[-1], *numbers


def _entries(row: RunningRequest | None, patch: int) -> range:
    assert row
    return range(row.window.ends[patch - 1] + 1, row.window.ends[patch] + 1)
