"""The thread that owns the engine. The server's event loop talks to it through queues."""

import asyncio
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue

from blt.inference.completion import Completion, FinishReason
from blt.inference.engine import Engine
from blt.inference.scoring import with_alternatives
from blt.patching.base import Patcher

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Piece:
    """What one choice has gained."""

    index: int
    text: str
    data: bytes = b""  # The bytes that the log-probabilities are for. One more of those stands for EOS.
    log_probs: Sequence[float] = ()
    top_log_probs: Sequence[dict[bytes, float]] = ()
    finish_reason: FinishReason | None = None
    is_prompt: bool = False


@dataclass(eq=False)
class Job:
    """The choices of one HTTP request."""

    completions: list[Completion[str]]
    streams: bool
    echoes: bool
    pieces: asyncio.Queue[Piece] = field(default_factory=asyncio.Queue)
    loop: asyncio.AbstractEventLoop = field(default_factory=asyncio.get_running_loop)


@dataclass
class _Choice:
    job: Job
    index: int
    reported: int = 0  # Log-probabilities.


class Worker:
    def __init__(self, engine: Engine, patcher: Patcher | None) -> None:
        self.engine, self.patcher = engine, patcher
        self._orders = SimpleQueue[Callable[[], None] | None]()
        self._choices: dict[Completion[str], _Choice] = {}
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

    def submit(self, job: Job) -> None:
        self._orders.put(partial(self._start, job))

    def cancel(self, job: Job) -> None:
        """Whatever is left of it."""
        self._orders.put(partial(self._cancel, job))

    def _work(self) -> None:
        while True:
            with suppress(Empty):
                # One new job at a time would have each prompt read in a pass of its own.
                while order := self._orders.get(block=not self.engine.busy):
                    order()
                return
            try:
                grown = self.engine.step()
            except Exception:
                log.exception("A step failed, and ended the requests that were running.")
                grown = [each for each in self._choices if each.done]
            self._report(grown)

    def _start(self, job: Job) -> None:
        self._choices |= {each: _Choice(job, index) for index, each in enumerate(job.completions)}
        try:
            if job.echoes:
                self._echo(job)
            for each in job.completions:
                self.engine.add(each)
        except Exception:
            log.exception("A prompt could not be scored.")
            for each in job.completions:
                each.finish_reason = "error"
        self._report([each for each in job.completions if each.done])

    def _echo(self, job: Job) -> None:
        scored, pieces = {}, []
        for index, each in enumerate(job.completions):
            if each.alternatives is not None and each.prompt not in scored:
                scored[each.prompt] = with_alternatives(
                    self.engine.model, self.patcher, each.prompt, each.alternatives
                )
            text = each.prompt.decode(errors="replace")
            log_probs, tops = scored.get(each.prompt, ([], []))
            pieces.append(Piece(index, text, each.prompt, log_probs, tops, is_prompt=True))
        _send([(job, piece) for piece in pieces])

    def _cancel(self, job: Job) -> None:
        for each in job.completions:
            self.engine.cancel(each)
            self._choices.pop(each, None)

    def _report(self, grown: Sequence[Completion[str]]) -> None:
        pieces = []
        for each in grown:
            choice = self._choices.pop(each) if each.done else self._choices[each]
            if (each.done or choice.job.streams) and ((text := each.take()) or each.done):
                new, choice.reported = slice(choice.reported, None), len(each.log_probs)
                details = (bytes(each.sampled[new]), each.log_probs[new], each.top_log_probs[new])
                pieces.append((choice.job, Piece(choice.index, text, *details, each.finish_reason)))
        _send(pieces)


def _send(pieces: list[tuple[Job, Piece]]) -> None:
    def deliver() -> None:
        for job, piece in pieces:
            job.pieces.put_nowait(piece)

    if pieces:
        pieces[0][0].loop.call_soon_threadsafe(deliver)
