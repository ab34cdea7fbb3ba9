"""The thread that owns the engine, and shares its rows fairly. The server's event loop talks to it through queues."""

import asyncio
import ctypes
import logging
import platform
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue

import torch.nn.functional as F

from blt.data.windows import grouped
from blt.errors import GIVES_NAN, require
from blt.generation.completion import Completion, FinishReason
from blt.generation.engine import Engine
from blt.inference.language_model import LanguageModel
from blt.inference.scoring import with_alternatives
from blt.patching.base import Patcher

log = logging.getLogger(__name__)

_EMBEDDED_BYTES = 2048  # In one pass.
_PIECE_BYTES = 128  # With log-probabilities. The event loop takes a piece at a time.
# Pieces. Beyond that a request starts nothing new, and its choices keep their text for now.
_MOST_UNREAD = 1024


@dataclass(frozen=True)
class Piece:
    """What one choice has gained."""

    index: int
    text: str
    data: bytes = b""  # The bytes that the log-probabilities are for. One more of those stands for EOS.
    log_probs: Sequence[float] = ()
    top_log_probs: Sequence[dict[bytes, float]] = ()
    finish_reason: FinishReason | None = None
    starts_prompt: bool = False
    embedding: Sequence[float] = ()

    def in_parts(self) -> list["Piece"]:
        if len(self.log_probs) <= _PIECE_BYTES:
            return [self]
        spans = (slice(start, start + _PIECE_BYTES) for start in range(0, len(self.log_probs), _PIECE_BYTES))
        parts = [
            Piece(self.index, "", self.data[at], self.log_probs[at], self.top_log_probs[at]) for at in spans
        ]
        parts[0] = replace(parts[0], text=self.text, starts_prompt=self.starts_prompt)
        return [*parts[:-1], replace(parts[-1], finish_reason=self.finish_reason)]


@dataclass(eq=False)
class Job:
    """The choices of one HTTP request, or the texts that it wants embedded."""

    completions: list[Completion[str]]
    streams: bool
    echoes: bool
    texts: Sequence[bytes] = ()
    pieces: asyncio.Queue[Piece] = field(default_factory=asyncio.Queue)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)

    @property
    def is_read(self) -> bool:
        return self.pieces.qsize() < _MOST_UNREAD


@dataclass
class _Turn:
    """A request's place in the queue."""

    waiting: deque[int]
    passes: Iterator[list[Piece]] | None  # Over its echo or its texts, until all has been sent.
    running: int = 0


@dataclass
class _Choice:
    job: Job
    index: int
    reported: int = 0  # Log-probabilities.


class Worker:
    def __init__(self, engine: Engine, patcher: Patcher | None) -> None:
        self.engine, self.patcher = engine, patcher
        self._orders = SimpleQueue[Callable[[], None] | None]()
        self._turns: dict[Job, _Turn] = {}
        self._choices: dict[Completion[str], _Choice] = {}  # Those that the engine has.
        self._next_pass = 0.0
        self._thread = threading.Thread(target=self._work, name="engine", daemon=True)

    @contextmanager
    def running(self) -> Iterator[None]:
        self._thread.start()
        try:
            yield
        finally:
            self._orders.put(None)
            self._thread.join()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def queued(self) -> int:
        return self.engine.queued + sum(len(turn.waiting) for turn in tuple(self._turns.values()))

    def submit(self, job: Job) -> None:
        passes = self._echo(job) if job.echoes else self._embeddings(job) if job.texts else None
        turn = _Turn(deque(range(len(job.completions))), passes)
        self._orders.put(partial(self._turns.__setitem__, job, turn))

    def cancel(self, job: Job) -> None:
        """Whatever is left of it."""
        self._orders.put(partial(self._cancel, job))

    def _work(self) -> None:
        has_worked = False
        while True:
            with suppress(Empty):
                # One new job at a time would have each prompt read in a pass of its own.
                seconds = 0.0 if has_worked else 0.01 if self._turns else None
                while order := self._orders.get(timeout=seconds):
                    order()
                    seconds = 0.0
                return
            has_worked = self._take_a_pass()
            self._share_out_rows()
            if self.engine.busy:
                has_worked = True
                self._step()
            elif not self._turns and self._orders.empty():
                _return_freed_memory()

    def _step(self) -> None:
        try:
            grown = self.engine.step()
        except Exception:
            log.exception("A step failed, and ended the requests that were at fault.")
            grown = [each for each in self._choices if each.done]
        self._report(grown)

    def _share_out_rows(self) -> None:
        """The request that has fewest goes first. A quarter of the rows is kept for those that have none."""
        rows = self.engine.rows
        while free := rows - len(self._choices):
            asking = [
                (job, turn)
                for job, turn in self._turns.items()
                if turn.waiting and not turn.passes and job.is_read and (not turn.running or free > rows // 4)
            ]
            if not asking:
                return
            job, turn = min(asking, key=lambda each: each[1].running)
            completion = job.completions[index := turn.waiting.popleft()]
            self._choices[completion], turn.running = _Choice(job, index), turn.running + 1
            self._turns[job] = self._turns.pop(job)  # Among equals, it now comes last.
            if self.engine.add(completion).done:
                self._report([completion])

    def _take_a_pass(self) -> bool:
        """While others generate, scoring gets half of the time."""
        job = next((job for job, turn in self._turns.items() if turn.passes and job.is_read), None)
        if job is None or ((start := time.monotonic()) < self._next_pass and self.engine.busy):
            return False
        turn = self._turns[job] = self._turns.pop(job)
        try:
            pieces = next(turn.passes or iter(()), None)
        except Exception:
            log.exception("A text could not be scored or embedded.")
            pieces = [Piece(0, "", finish_reason="error")]
            self._cancel(job)
        turn.passes = None if pieces is None else turn.passes
        _send([(job, part) for piece in pieces or () for part in piece.in_parts()])
        self._next_pass = 2 * time.monotonic() - start
        return True

    def _echo(self, job: Job) -> Iterator[list[Piece]]:
        alike: dict[bytes, list[int]] = {}
        for index, each in enumerate(job.completions):
            alike.setdefault(each.prompt, []).append(index)
        count, engine = job.completions[0].alternatives, self.engine
        for prompt, indices in alike.items():
            text, done = prompt.decode(errors="replace"), 0
            if count is None or not prompt:
                yield [Piece(index, text, starts_prompt=True) for index in indices]
                continue
            for values, tops in with_alternatives(
                engine.model, self.patcher, engine.alphabet.spellings, prompt, count
            ):
                data, is_first = prompt[done : done + len(values)], not done
                yield [Piece(index, text * is_first, data, values, tops, None, is_first) for index in indices]
                done += len(values)

    def _embeddings(self, job: Job) -> Iterator[list[Piece]]:
        lm = LanguageModel(self.engine.model, self.patcher)
        for group in grouped(enumerate(job.texts), _EMBEDDED_BYTES, lambda each: len(each[1])):
            vectors = F.normalize(lm.embed([text for _, text in group]))
            require(vectors.isfinite().all(), GIVES_NAN)
            yield [
                Piece(index, "", finish_reason="stop", embedding=each.tolist())
                for (index, _), each in zip(group, vectors, strict=True)
            ]

    def _cancel(self, job: Job) -> None:
        self._turns.pop(job, None)
        for each in job.completions:
            if self._choices.pop(each, None):
                self.engine.cancel(each)

    def _report(self, grown: Sequence[Completion[str]]) -> None:
        pieces = []
        for each in grown:
            choice = self._choices.pop(each) if each.done else self._choices[each]
            job = choice.job
            self._turns[job].running -= each.done
            if (each.done or (job.streams and job.is_read)) and ((text := each.take()) or each.done):
                new, choice.reported = slice(choice.reported, None), len(each.log_probs)
                details = (bytes(each.sampled[new]), each.log_probs[new], each.top_log_probs[new])
                pieces += [
                    (job, part) for part in Piece(choice.index, text, *details, each.finish_reason).in_parts()
                ]
        _send(pieces)


def _return_freed_memory() -> None:
    """glibc would keep what the largest cache has taken."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _send(pieces: list[tuple[Job, Piece]]) -> None:
    def deliver() -> None:
        for job, piece in pieces:
            job.pieces.put_nowait(piece)

    if pieces:
        pieces[0][0].loop.call_soon_threadsafe(deliver)
