"""Generates for many requests at once. They join and leave between steps."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from operator import attrgetter
from typing import Any, Protocol

import torch

from blt.data.windows import BATCH_BYTES
from blt.errors import require
from blt.generation.completion import Completion, Text
from blt.generation.decoding import CachedDecoding, Decoding, FixedShapeRunner, StepRunner, UncachedDecoding
from blt.generation.running import RunningRequest, features_of
from blt.generation.sampling import BYTES, SamplerFeatures, Sampling, alphabet_of
from blt.models.base import Model, evaluating
from blt.nn.cache import ArrayBackend, CacheSize
from blt.nn.numpy_twins import NoTwin, NumpyBackend
from blt.patching.base import Patcher

MOST_ALTERNATIVES = 20
LONGEST_WAIT = 16  # Steps, of a row for the latent model.
_RESERVED_BYTES = 4096  # A request gets room for this many new bytes at first.
# Room for patches, over their usual number. Text that is forced on a model surprises it, and so has more.
_SPARE_PATCHES, _SPARE_STEERED_PATCHES = 1.5, 3.0
_MOST_FIXED_ROWS = 4096
_MOST_IDLE_CACHE = 8  # A cache this many times larger than its rows need is given up.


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
        require(isinstance(rows, int) and rows > 0, f"rows must be a positive whole number, not {rows!r}")
        require(
            rows <= _MOST_FIXED_ROWS or not (cuda_graphs or compile),
            f"With cuda_graphs or compile, every step takes all rows, so there can be at most {_MOST_FIXED_ROWS:,}.",
        )
        require(
            not cuda_graphs or lm.model.device.type == "cuda", "cuda_graphs needs a model on a CUDA device."
        )
        self.model, self.alphabet = lm.model, alphabet_of(lm.patcher)
        # A token model's patcher is its tokenizer, which is the alphabet.
        self.patcher = lm.patcher if self.alphabet is BYTES else None
        self.rows, self.cuda_graphs, self.compile = rows, cuda_graphs, compile
        self.latent_passes = 0  # So far, without those over prompts.
        expected = lm.patcher.config.expected_patch_size if lm.patcher else None
        self._patch_size = (
            (lm.patch_size or expected) if expected or self.model.config.patch_targets else None
        )
        self._is_cached = lm.generates_with_cache()
        self._modules = list(self.model.modules())
        self._queue = deque[Completion[Any]]()
        self._lm = lm
        self._rows: list[RunningRequest | None] = []  # By their place in the cache.
        self._running: list[RunningRequest] = []
        self._features = SamplerFeatures()
        self._capacity = CacheSize(
            0, 0, 0, 0, ArrayBackend(self.model.device), has_fixed_shapes=cuda_graphs or compile
        )
        self._uncached = UncachedDecoding(self.model, self.patcher, self.alphabet)
        self._decoding: Decoding = self._uncached
        self._longest = self.model.config.most_ids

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
        self.check(completion)
        completion.begin(self.alphabet, self.model.config.context)
        if not completion.done:
            self._queue.append(completion)
        return completion

    def check(self, completion: Completion[Any]) -> None:
        """Refuses what this model cannot do. Any thread may call it."""
        if completion.before:
            config, size = self.model.config, len(completion.before) + len(completion.prompt)
            require(
                config.provenance.fills_in_the_middle,
                "This model cannot use a suffix. Train it with data.transforms=[fill_in_the_middle].",
            )
            require(
                size < config.context,
                f"The prompt and the suffix take {size:,} bytes, and the model's context holds {config.context - 1:,}.",
            )

    def cancel(self, completion: Completion[Any]) -> None:
        """Its row is free at once. It keeps the text that it has."""
        if not completion.done:
            completion.finish_reason = "cancelled"
            with suppress(ValueError):
                self._queue.remove(completion)
            self._release()

    def step(self) -> list[Completion[Any]]:
        """Returns the requests that have grown or ended. If it raises, only those at fault end, with "error"."""
        is_training = any(map(attrgetter("training"), self._modules))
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
        except BaseException as error:
            rows = self._running
            self._give_up_cache()  # It may hold NaN.
            suspects = rows if isinstance(error, Exception) and len(rows) > 1 else []
            for row in [row for row in suspects if self._fails_alone(row)] or rows:
                row.completion.finish_reason = row.completion.finish_reason or "error"
            # The others start again from their text.
            self._rows = [row and RunningRequest(row.index, row.completion) for row in self._rows]
            self._release()
            raise

    def _fails_alone(self, row: RunningRequest) -> bool:
        alone = Engine(self._lm, 1)
        alone.add(deepcopy(row.completion))
        try:
            alone.step()
        except Exception:
            return True
        return False

    def _step(self) -> list[Completion[Any]]:
        self._admit()
        grown = self._close_patches()
        # Checked drafts may have ended a request, or filled its window.
        ready = [row for row in self._running if row not in grown and self._is_ready(row)]
        was_behind = [self._is_behind(row) for row in ready]
        is_processed = any(row.completion.sampling.logits_processor for row in ready)
        logits = self._decoding.predict(ready, self._rows) if is_processed else None
        results = self._decoding.advance(ready, self._features, self._rows, logits) if ready else []
        for row, is_draft, result in zip(ready, was_behind, results, strict=True):
            if is_draft:
                row.drafted += 1
            else:
                row.deliver(self.alphabet, result, self._features.alternatives)
                grown.append(row)
        if any(row.completion.finish_reason for row in grown):
            self._release()
        return [row.completion for row in grown]

    def _admit(self) -> None:
        if has_new_rows := bool(self._queue) and self.running < self.rows:
            free = (index for index in range(self.rows) if index >= len(self._rows) or not self._rows[index])
            for index in list(islice(free, len(self._queue))):
                self._rows[index : index + 1] = [RunningRequest(index, self._queue.popleft())]
            self._release()
        to_prefill = [row for row in self._running if row.moves_window(self.alphabet, self.model)]
        if has_new_rows and self._is_mostly_idle():
            self._give_up_cache()
        while True:
            if self._is_cached and self._outgrows_cache(to_prefill):
                self._grow_cache()
                to_prefill = self._running
            if not to_prefill:
                return
            self._decoding.prefill(to_prefill)
            to_prefill = []

    def _release(self) -> None:
        self._rows = [None if row is None or row.completion.done else row for row in self._rows]
        self._running = [row for row in self._rows if row]
        self._features = features_of(self._running)
        if not (self.busy or self._capacity.has_fixed_shapes):
            self._give_up_cache()

    def _give_up_cache(self) -> None:
        self._capacity = replace(self._capacity, rows=0, entries=0, patches=0)
        self._decoding = self._uncached

    def _is_mostly_idle(self) -> bool:
        capacity, needed = self._capacity, self.running * max(map(self._entries, self._running))
        return not capacity.has_fixed_shapes and capacity.rows * capacity.entries > max(
            _MOST_IDLE_CACHE * needed, BATCH_BYTES
        )

    def _outgrows_cache(self, to_prefill: Sequence[RunningRequest]) -> bool:
        capacity = self._capacity
        return any(
            row.index >= capacity.rows
            or len(row.window.ids) >= capacity.entries
            or len(row.window.ends) >= capacity.patches
            for row in self._running
        ) or any(
            self._entries(row) > capacity.entries or self._rollback(row) > capacity.rollback
            for row in to_prefill
        )

    def _entries(self, row: RunningRequest) -> int:
        left, held = row.completion.most_bytes - row.completion.new_bytes, len(row.window.ids)
        coming = -(-min(left, _RESERVED_BYTES) // self.alphabet.id_bytes)
        # A pretrained vocabulary may spell a byte with two ids, and so hold more than the context.
        return max(min(held + coming, self._longest), held) + 1

    def _rollback(self, row: RunningRequest) -> int:
        draft = min(row.completion.sampling.draft, self.model.config.context)
        return draft + 1 if draft and not self._capacity.has_fixed_shapes else 0

    def _grow_cache(self) -> None:
        """A new cache, into which all rows are filled again. It grows by doubling, so this is rare."""
        old, rows = self._capacity, self._running
        entries = max(map(self._entries, rows))
        entries = (
            max(entries, min(2 * old.entries, self._longest + 1)) if entries > old.entries else old.entries
        )
        is_steered = any(row.completion.sampling.is_steered for row in rows)
        spare = _SPARE_STEERED_PATCHES if is_steered else _SPARE_PATCHES
        expected = int(spare * entries / (self._patch_size or 1)) + 8
        patches = min(max(old.patches, expected, *(2 * len(row.window.ends) for row in rows)), entries + 1)
        count = self.rows if old.has_fixed_shapes else min(2 ** (len(rows) - 1).bit_length(), self.rows)
        count, rollback = max(count, old.rows), max(old.rollback, *map(self._rollback, rows))
        self._capacity = replace(old, rows=count, entries=entries, patches=patches, rollback=rollback)
        self._rows = [*rows, *[None] * (count - len(rows))]
        for index, row in enumerate(rows):
            row.index = index
            row.drop_drafts()
        self._decoding = self._uncached  # Frees the old cache first.
        self._decoding = self._new_decoding(self._capacity)

    def _new_decoding(self, capacity: CacheSize) -> Decoding:
        parts = self.model, self.patcher, self.alphabet
        if capacity.has_fixed_shapes:
            return CachedDecoding(
                *parts, capacity, FixedShapeRunner(capacity.arrays, self.compile, self.cuda_graphs)
            )
        with suppress(NoTwin):
            arrays = NumpyBackend(self.model.device)
            return CachedDecoding(*parts, replace(capacity, arrays=arrays), StepRunner(arrays))
        return CachedDecoding(*parts, capacity, StepRunner(capacity.arrays))

    def _is_behind(self, row: RunningRequest) -> bool:
        return bool(self._decoding.patch_cost) and row.is_behind

    def _is_ready(self, row: RunningRequest) -> bool:
        return not self._is_behind(row) or (
            self._capacity.rollback > 0 and row.may_draft(self.model.config.context)
        )

    def _close_patches(self) -> list[RunningRequest]:
        """Rows wait for the latent model until the steps that they have lost would have paid for its pass.

        Returns those whose drafts have given them new bytes.
        """
        waiting = [row for row in self._running if not self._is_ready(row)]
        for row in waiting:
            row.waited += 1
        lost = sum(row.waited for row in waiting) / max(self.running, 1)
        is_due = lost > _pass_in_steps(self._decoding.patch_cost) or any(
            row.waited > LONGEST_WAIT for row in waiting
        )
        if not waiting or not (is_due or len(waiting) == self.running):
            return []
        self._decoding.close(waiting, self._rows)
        self.latent_passes += 1
        return self._check_drafts([row for row in waiting if row.drafted])

    def _check_drafts(self, rows: Sequence[RunningRequest]) -> list[RunningRequest]:
        """BLT-S (arXiv:2605.08044): a draft stands if the sampler, with the same random number, gives it again."""
        results, grown = iter(self._decoding.check(rows, self._features) if rows else ()), []
        for row in rows:
            drafts = row.window.ids[-row.drafted :]
            for drafted, result in [(drafted, next(results)) for drafted in drafts]:
                if drafted != result[0] or row.completion.done:
                    break
                row.deliver(self.alphabet, result, self._features.alternatives)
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
