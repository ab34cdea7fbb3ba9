"""Generates for many requests at once. They join and leave between steps."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any, Protocol

import torch

from blt.errors import require
from blt.inference.alphabet import BYTES, alphabet_of
from blt.inference.completion import Completion, Text
from blt.inference.rows import Row, needs_of
from blt.inference.running import FixedRunner, Runner
from blt.inference.sampling import Needs, Sampling
from blt.inference.steps import Cached, Recomputing, Steps
from blt.models.base import Model, evaluating
from blt.nn.numpy_twins import Declined, NumpyArrays
from blt.nn.stepping import Arrays, Room
from blt.patching.base import Patcher

MOST_ALTERNATIVES = 20
LONGEST_WAIT = 16  # Steps, of a row for the latent model.
_RESERVED_BYTES = 4096  # A request gets room for this many new bytes at first.
_SPARE_PATCHES = 1.5


class Generating(Protocol):
    """A `LanguageModel`."""

    @property
    def model(self) -> Model: ...
    @property
    def patcher(self) -> Patcher | None: ...
    @property
    def patch_size(self) -> float | None: ...
    def generates_with_cache(self) -> bool: ...


class Engine:
    """Not for use from several threads at once."""

    def __init__(
        self, lm: Generating, rows: int = 32, *, cuda_graphs: bool = False, compile: bool = False
    ) -> None:
        require(rows > 0, "rows must be positive")
        require(
            not cuda_graphs or lm.model.device.type == "cuda", "cuda_graphs needs a model on a CUDA device."
        )
        self.model, self.alphabet = lm.model, alphabet_of(lm.patcher)
        # A token model's patcher is its tokenizer, which is the alphabet.
        self.patcher = lm.patcher if self.alphabet is BYTES else None
        self.rows, self.cuda_graphs, self.compile = rows, cuda_graphs, compile
        self.latent_passes = 0  # So far, without those over prompts.
        expected = self.patcher.config.expected_patch_size if self.patcher else None
        self._patch_size = (
            (lm.patch_size or expected) if expected or self.model.config.patch_targets else None
        )
        self._is_cached = lm.generates_with_cache()
        self._modules = list(self.model.modules())
        self._queue = deque[Completion[Any]]()
        self._rows: list[Row | None] = [None] * rows
        self._running: list[Row] = []
        self._needs = Needs()
        self._room = Room(rows, 0, 0, 0, Arrays(self.model.device), has_fixed_shapes=cuda_graphs or compile)
        self._steps: Steps = Recomputing(self.model, self.patcher, self.alphabet)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def queued(self) -> int:
        return len(self._queue)

    @property
    def busy(self) -> bool:
        return bool(self._running or self._queue)

    def submit(
        self,
        prompt: Text,
        max_new_bytes: int = 256,
        *,
        log_probs: bool = False,
        top_log_probs: int = 0,
        variant: int = 0,
        **options: Any,
    ) -> Completion[Text]:
        """Takes the options of `generate`. Equal requests with one seed give equal text, unless their `variant` differs."""
        alternatives = wanted_alternatives(log_probs, top_log_probs)
        return self.add(Completion(prompt, Sampling.of(max_new_bytes, options), variant, alternatives))

    def add(self, completion: Completion[Text]) -> Completion[Text]:
        if not completion.done:
            self._queue.append(completion)
        return completion

    def cancel(self, completion: Completion[Any]) -> None:
        """Its row is free at once. It keeps the text that it has."""
        if not completion.done:
            completion.finish_reason = "cancelled"
            with suppress(ValueError):
                self._queue.remove(completion)
            self._release()

    def step(self) -> list[Completion[Any]]:
        """Returns the requests that have grown or ended. If it raises, those that were running end with "error"."""
        is_training = any(module.training for module in self._modules)
        with evaluating(self.model) if is_training else nullcontext(), self._stepping():
            return self._step()

    def run(self) -> None:
        """Step until all requests have ended."""
        with evaluating(self.model), self._stepping():
            while self.busy:
                self._step()

    def stream(self, completion: Completion[Text]) -> Iterator[Text]:
        """Step until it has ended, and give its text piece by piece."""
        with evaluating(self.model):
            while True:
                if piece := completion.take():
                    yield piece
                if completion.done:
                    return
                with self._stepping():
                    self._step()

    @contextmanager
    def _stepping(self) -> Iterator[None]:
        try:
            with torch.inference_mode():
                yield
        except BaseException:
            for row in self._running:
                row.completion.finish_reason = row.completion.finish_reason or "error"
            self._release()
            self._room = replace(self._room, entries=0, patches=0)  # The cache may hold NaN.
            raise

    def _step(self) -> list[Completion[Any]]:
        self._admit()
        grown = self._close_patches()
        # Checked drafts may have ended a request, or filled its window.
        ready = [row for row in self._running if row not in grown and self._is_ready(row)]
        was_behind = [self._is_behind(row) for row in ready]
        results = self._steps.advance(ready, self._needs, self._rows) if ready else []
        for row, is_draft, result in zip(ready, was_behind, results, strict=True):
            if is_draft:
                row.drafted += 1
            else:
                row.deliver(self.alphabet, result, self._needs.alternatives)
                grown.append(row)
        if any(row.completion.finish_reason for row in grown):
            self._release()
        return [row.completion for row in grown]

    def _admit(self) -> None:
        if self._queue and None in self._rows:
            for index, row in enumerate(self._rows):
                if row is None and self._queue:
                    self._rows[index] = Row(index, self._queue.popleft())
            self._release()
        context = self.model.config.context
        unfilled = [row for row in self._running if row.moves_window(self.alphabet, context)]
        while True:
            if self._is_cached and self._outgrows_room(unfilled):
                self._make_room()
                unfilled = self._running
            if not unfilled:
                return
            self._steps.fill(unfilled)
            unfilled = []

    def _release(self) -> None:
        self._rows = [None if row is None or row.completion.done else row for row in self._rows]
        self._running = [row for row in self._rows if row]
        self._needs = needs_of(self._running)

    def _outgrows_room(self, unfilled: Sequence[Row]) -> bool:
        room = self._room
        return any(
            len(row.window.ids) >= room.entries or len(row.window.ends) >= room.patches
            for row in self._running
        ) or any(self._entries(row) > room.entries or self._slack(row) > room.slack for row in unfilled)

    def _entries(self, row: Row) -> int:
        left, held = row.completion.sampling.max_new_bytes - row.completion.new_bytes, len(row.window.ids)
        coming = -(-min(left, _RESERVED_BYTES) // self.alphabet.id_bytes)
        # A pretrained vocabulary may spell a byte with two ids, and so hold more than the context.
        return max(min(held + coming, self.model.config.context), held) + 1

    def _slack(self, row: Row) -> int:
        draft = min(row.completion.sampling.draft, self.model.config.context)
        return draft + 1 if draft and not self._room.has_fixed_shapes else 0

    def _make_room(self) -> None:
        """A new cache, into which all rows are filled again. It grows by doubling, so this is rare."""
        old, rows = self._room, self._running
        entries = max(map(self._entries, rows))
        entries = (
            max(entries, min(2 * old.entries, self.model.config.context + 1))
            if entries > old.entries
            else old.entries
        )
        expected = int(_SPARE_PATCHES * entries / (self._patch_size or 1)) + 8
        patches = min(max(old.patches, expected, *(2 * len(row.window.ends) for row in rows)), entries + 1)
        self._room = replace(
            old, entries=entries, patches=patches, slack=max(old.slack, *map(self._slack, rows))
        )
        for row in rows:
            row.drop_drafts()
        self._steps = Recomputing(self.model, self.patcher, self.alphabet)  # Frees the old cache first.
        self._steps = self._new_steps(self._room)

    def _new_steps(self, room: Room) -> Steps:
        parts = self.model, self.patcher, self.alphabet
        if room.has_fixed_shapes:
            return Cached(*parts, room, FixedRunner(room.arrays, self.compile, self.cuda_graphs))
        with suppress(Declined):
            arrays = NumpyArrays(self.model.device)
            return Cached(*parts, replace(room, arrays=arrays), Runner(arrays))
        return Cached(*parts, room, Runner(room.arrays))

    def _is_behind(self, row: Row) -> bool:
        return bool(self._steps.patch_cost) and row.is_behind

    def _is_ready(self, row: Row) -> bool:
        return not self._is_behind(row) or (self._room.slack > 0 and row.may_draft(self.model.config.context))

    def _close_patches(self) -> list[Row]:
        """Rows wait for the latent model until the steps that they have lost would have paid for its pass.

        Returns those whose drafts have given them new bytes.
        """
        waiting = [row for row in self._running if not self._is_ready(row)]
        for row in waiting:
            row.waited += 1
        lost = sum(row.waited for row in waiting) / max(self.running, 1)
        is_due = lost > _pass_in_steps(self._steps.patch_cost) or any(
            row.waited > LONGEST_WAIT for row in waiting
        )
        if not waiting or not (is_due or len(waiting) == self.running):
            return []
        self._steps.close(waiting, self._rows)
        self.latent_passes += 1
        return self._check_drafts([row for row in waiting if row.drafted])

    def _check_drafts(self, rows: Sequence[Row]) -> list[Row]:
        """BLT-S (arXiv:2605.08044): a draft stands if the sampler, with the same random number, gives it again."""
        results, grown = iter(self._steps.check(rows, self._needs) if rows else ()), []
        for row in rows:
            drafts = row.window.ids[-row.drafted :]
            for drafted, result in [(drafted, next(results)) for drafted in drafts]:
                if drafted != result[0] or row.completion.done:
                    break
                row.deliver(self.alphabet, result, self._needs.alternatives)
                row.drafted -= 1
            if row.drafted < len(drafts):
                grown.append(row)
            row.drop_drafts()
        return grown


def _pass_in_steps(patch_cost: float) -> float:
    """A step also samples and patches, so a latent pass takes fewer of them than its weights suggest."""
    return max(patch_cost / 2, 1.0)


def wanted_alternatives(log_probs: bool, top_log_probs: int) -> int | None:
    require(
        isinstance(top_log_probs, int) and 0 <= top_log_probs <= MOST_ALTERNATIVES,
        f"top_log_probs must be 0 to {MOST_ALTERNATIVES}",
    )
    return top_log_probs if log_probs or top_log_probs else None
