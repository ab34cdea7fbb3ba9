"""Steps of a model and its patcher, under the window rule."""

from collections.abc import Sequence

import torch
from torch import Tensor

from blt.batch import BOS, Batch, byte_ids
from blt.inference.windows import window_start
from blt.models.base import Model
from blt.patching.base import Patcher
from blt.patching.stream import PatchStream


class Recomputing:
    """As `Decoding`, for a model with no cache: each step is a forward pass over the whole window."""

    def __init__(self, model: Model, patcher: Patcher | None, prompts: Sequence[bytes]) -> None:
        self.model, self.patcher, self.context = model, patcher, model.config.context
        self.windows = [_first_window(prompt, self.context) for prompt in prompts]

    def start(self) -> Tensor:
        return self._last_logits(range(len(self.windows)))

    def step(self, rows: Sequence[int], ids: Sequence[int]) -> Tensor:
        for row, new in zip(rows, ids, strict=True):
            window = self.windows[row]
            self.windows[row] = [*window[self.context // 2 * (len(window) == self.context) :], new]
        return self._last_logits(rows)

    def _last_logits(self, rows: Sequence[int]) -> Tensor:
        batch = Batch.of_inputs([self.windows[row] for row in rows]).to(self.model.device)
        output = self.model.run(self.patcher.patch(batch) if self.patcher else batch)
        return output.logits[batch.segments.offsets[1:] - 1]


def _first_window(prompt: bytes, context: int) -> list[int]:
    start = window_start(len(prompt), context)
    return [BOS] * (start == 0) + byte_ids(prompt[max(start - 1, 0) :]).tolist()  # type: ignore[no-any-return]


class Decoding:
    """Several sequences, the rows, each holding at most one window."""

    def __init__(
        self, model: Model, patcher: Patcher | None, prompts: Sequence[bytes], new_bytes: int, slack: int = 0
    ) -> None:
        self.context, self.device = model.config.context, model.device
        capacity = min(self.context, max(map(len, prompts)) + 1 + new_bytes + slack)
        self.cache = model.new_cache(len(prompts), capacity, slack)
        self.patches = patcher and PatchStream(patcher, len(prompts), capacity, slack, self.device)
        self.windows = [_first_window(prompt, self.context) for prompt in prompts]

    def start(self) -> Tensor:
        """[rows, vocab]: the logits after each prompt."""
        return torch.stack([self._fill(row) for row in range(len(self.windows))])

    def step(self, rows: Sequence[int], ids: Sequence[int]) -> Tensor:
        """Add an id to each of `rows`. Returns [rows, vocab] logits."""
        fitting = [(row, [new]) for row, new in zip(rows, ids, strict=True) if self.room(row)]
        if len(fitting) == len(rows):
            return self.extend(rows, [new for _, new in fitting])
        logits = {}
        for row, new in zip(rows, ids, strict=True):
            if not self.room(row):
                self.windows[row] = [*self.windows[row][self.context // 2 :], new]
                logits[row] = self._fill(row)
        if fitting:
            others = [row for row, _ in fitting]
            logits |= zip(others, self.extend(others, [new for _, new in fitting]), strict=True)
        return torch.stack([logits[row] for row in rows])

    def room(self, row: int) -> int:
        """How many more ids the row's window takes."""
        return self.context - len(self.windows[row])

    def extend(self, rows: Sequence[int], ids: list[list[int]]) -> Tensor:
        """One id for each of many rows, or many for one. They must fit in the window."""
        for row, new in zip(rows, ids, strict=True):
            self.windows[row] += new
        ends = self.patches.extend(rows, ids) if self.patches else [[False] * len(new) for new in ids]
        return self.cache.extend(rows, ids, ends)

    def rewind(self, row: int, count: int) -> None:
        del self.windows[row][len(self.windows[row]) - count :]
        self.cache.rewind(row, count)
        if self.patches:
            self.patches.rewind(row, count)

    def _fill(self, row: int) -> Tensor:
        batch = Batch.of_inputs([self.windows[row]]).to(self.device)
        if self.patches:
            batch = batch.with_patches(self.patches.fill(row, batch))
        return self.cache.fill(row, batch)[-1]
