"""A model's state while it generates."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from blt.batch import Batch, Segments
from blt.nn.cache import Array, CacheSize, PrefillRows, StepPositions


class PatchBytes(NamedTuple):
    """The m positions of the n patches that a step closes."""

    rows: Array  # [m]
    entries: Array  # [m]
    own: Array  # [m]: which of the patches, in rising order; n for padding
    slots: int  # n, and one more if there may be padding or a patch with no positions


class Cache(ABC):
    """For each id: `read`, then `close` if it ends a patch, then `predict`.

    Those three are written in what torch and NumPy have in common, and read nothing from the device.
    """

    # The weights that `close` reads, over those that the other two do. With 0, it is never called.
    patch_cost: float = 0.0
    gives_entropies = False  # If so, it has `prefill_logits`, and can serve a patcher.
    finds_patches = False  # If so, `ends_in` and `ends_at` take the place of a patcher.

    def __init__(self, capacity: CacheSize, ids_seen: int = 1) -> None:
        arrays = capacity.arrays
        self._ids = torch.zeros(capacity.rows, capacity.entries, dtype=torch.int64, device=arrays.device)
        self.ids = arrays.twin(self._ids)
        self._ages = arrays.twin(torch.arange(ids_seen - 1, -1, -1, device=arrays.device))

    def prefill(self, rows: Sequence[Sequence[int]], batch: Batch) -> None:
        """Start the rows of each segment afresh, in one parallel pass."""
        PrefillRows(rows, batch.segments.lengths).store(self._ids, batch.inputs)

    def prefill_logits(self, rows: Sequence[Sequence[int]], batch: Batch, contexts: Segments) -> Tensor:
        """As `prefill`, where the model starts afresh at each of a row's `contexts`."""
        raise NotImplementedError

    def read(self, ids: Array, at: StepPositions) -> None:
        self.ids[at.rows, at.entries] = ids

    def close(self, at: StepPositions, patch_bytes: PatchBytes) -> None:
        """The entries of `at` count patches."""
        raise NotImplementedError

    @abstractmethod
    def predict(self, at: StepPositions) -> Array:
        """[n, vocab] logits."""

    def ends_in(self, batch: Batch) -> Tensor:
        """[n] booleans, before `prefill`."""
        raise NotImplementedError

    def ends_at(self, at: StepPositions) -> Array:
        """[n] booleans, after `read`."""
        raise NotImplementedError

    def recent_ids(self, rows: Array, entries: Array) -> Array:
        """[n, ids_seen]: oldest first, and 0 before the row."""
        seen = entries[:, None] - self._ages
        return self.ids[rows[:, None], seen % self.ids.shape[1]] * (seen >= 0)


def weights_in(*stacks: nn.Module) -> int:
    return sum(weight.numel() for stack in stacks for weight in stack.parameters())
