"""Patching during generation. The entropy model steps on the device, and the rule runs on the host."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import nn

from blt.batch import Batch, Segments
from blt.models.cache import Cache
from blt.nn.cache import Array, CacheSize, StepPositions, log_softmax
from blt.nn.layers import has_hooks
from blt.patching.base import Patcher
from blt.patching.entropy_model import NEWLINE


@dataclass
class Window:
    """What the host knows of one row. The lists that a model has no use for stay empty."""

    ids: list[int]
    entropies: list[float] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # The entries that end a patch.
    resets: list[int] = field(default_factory=lambda: [0])  # Those at which the entropy model starts anew.

    def cut_to(self, length: int) -> None:
        del self.ids[length:], self.entropies[length:]
        for entries in (self.ends, self.resets):
            while entries and entries[-1] >= length:
                entries.pop()


class PatchStream:
    def __init__(self, patcher: Patcher, capacity: CacheSize) -> None:
        self.patcher, self.device, self.xp = patcher, capacity.arrays.device, capacity.arrays.xp
        self.entropy = patcher.entropy_pass()
        model = self.entropy.model if self.entropy else None
        cache = model.new_cache(capacity) if model and not model.why_uncached() else None
        self.cache = cache if cache and cache.gives_entropies else None
        self.resets = bool(self.entropy and self.entropy.reset_at_newline)
        self.threshold = (
            patcher.only_threshold() if not (has_hooks(patcher) or patcher.config.max_length) else None
        )
        self.rule = (
            patcher
            if self.device.type == "cpu"
            else deepcopy(patcher, {id(model): nn.Module()} if model else {}).cpu()
        )

    def prefill(
        self, rows: Sequence[Sequence[int]], batch: Batch, windows: Sequence[Sequence[Window]]
    ) -> Batch:
        """Each segment goes to its rows, and their windows. Returns the batch, patched."""
        lengths = batch.segments.lengths
        contexts = self.entropy.segments(batch) if self.entropy else batch.segments
        if self.cache:
            logits = self.cache.prefill_logits(rows, batch, contexts)
            batch = batch.with_entropies(_entropy(logits, torch).float())
        batch = self.patcher.patch(batch)
        entropies = torch.empty(len(batch), 0) if batch.entropies is None else batch.entropies
        columns = (each.cpu().split(lengths) for each in (entropies, batch.layout.ends, contexts.starts))
        for alike, values, ends, resets in zip(windows, *columns, strict=True):
            for window in alike:
                window.entropies = values.flatten().tolist()
                window.ends, window.resets = (each.nonzero()[:, 0].tolist() for each in (ends, resets))
        return batch

    def signals(self, ids: Array, at: StepPositions, since_reset: Array) -> Array | None:
        """The cached entropy model's entropies, after new ids that lie `since_reset` behind its latest start."""
        if self.cache is None:
            return None
        self.cache.read(ids, at)
        if self.resets:
            at = at._replace(positions=since_reset * (ids != NEWLINE), least=0)
        return _entropy(self.cache.predict(at), self.xp)

    def extend(self, windows: Sequence[Window], entropies: Sequence[float]) -> None:
        """Each window has one new id. `entropies` count only if they come from the cached model."""
        if self.entropy:
            for window, value in zip(
                windows, entropies if self.cache else self._afresh(windows), strict=True
            ):
                window.entropies.append(value)
                if self.resets and window.ids[-1] == NEWLINE:
                    window.resets.append(len(window.ids) - 1)
        for window, is_end in zip(windows, self._latest_ends(windows), strict=True):
            if is_end:
                window.ends.append(len(window.ids) - 1)

    def _latest_ends(self, windows: Sequence[Window]) -> list[bool]:
        if self.threshold is not None:
            return [bool(np.float32(window.entropies[-1]) > self.threshold) for window in windows]
        # A segment's first position always ends a patch, so a row can be shown from its latest end on.
        starts = [window.ends[-1] * self.rule.forgets_finished_patches for window in windows]
        tails = _tails(windows, starts, with_entropies=bool(self.entropy))
        ends = self.rule(tails).tolist()
        return [ends[stop - 1] for stop in accumulate(tails.segments.lengths)]

    def _afresh(self, windows: Sequence[Window]) -> list[float]:
        """A table needs only the byte before, and a model with no cache the whole window."""
        assert self.entropy
        if self.entropy.model:
            entropy, batch = self.entropy, _tails(windows, [0] * len(windows)).to(self.device)
        else:
            entropy, batch = self.rule.entropy_pass() or self.entropy, _tails(windows, [-2] * len(windows))
        return entropy(batch)[batch.segments.offsets[1:] - 1].tolist()


class RouterStream:
    """Takes the place of a `PatchStream` where the model's cache finds the patches."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache

    def prefill(
        self, rows: Sequence[Sequence[int]], batch: Batch, windows: Sequence[Sequence[Window]]
    ) -> Batch:
        batch = batch.with_patches(self.cache.ends_in(batch))
        for alike, ends in zip(windows, batch.layout.ends.cpu().split(batch.segments.lengths), strict=True):
            for window in alike:
                window.ends = ends.nonzero()[:, 0].tolist()
        return batch

    def signals(self, ids: Array, at: StepPositions, since_reset: Array) -> Array:
        return self.cache.ends_at(at)

    def extend(self, windows: Sequence[Window], signals: Sequence[float]) -> None:
        for window, is_end in zip(windows, signals, strict=True):
            if is_end:
                window.ends.append(len(window.ids) - 1)


def _entropy(logits: Array, xp: Any) -> Array:
    """In fp32, the rounding of this sum would depend on the batch, and now and then move a patch end."""
    log_probs = log_softmax(xp.asarray(logits, dtype=xp.float64), xp)
    return -(xp.exp(log_probs) * log_probs).sum(-1)


def _tails(windows: Sequence[Window], starts: list[int], with_entropies: bool = False) -> Batch:
    ids, lengths, positions, entropies = list[int](), list[int](), list[int](), list[float]()
    for window, start in zip(windows, starts, strict=True):
        ids += (tail := window.ids[start:])
        lengths.append(len(tail))
        positions += range(len(tail))
        entropies += window.entropies[start:] if with_entropies else ()

    def tensor(values: object, dtype: type) -> torch.Tensor:
        return torch.from_numpy(np.array(values, dtype))  # Several times as fast as torch.tensor.

    inputs, offsets = tensor(ids, np.int64), tensor([0, *accumulate(lengths)], np.int32)
    return Batch(
        inputs,
        targets=inputs,
        scored=tensor([False] * len(ids), np.bool_),
        segments=Segments(tuple(lengths), offsets, tensor(positions, np.int64)),
        entropies=tensor(entropies, np.float32) if with_entropies else None,
    )
