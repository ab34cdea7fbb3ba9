"""One request to the engine: where it stops, how much of it is safe to show, and its state while it runs."""

import random
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Generic, Literal, TypeVar

import numpy as np

from blt.batch import BYTE_OFFSET, EOS, Batch, Segment, to_bytes
from blt.data.windows import window_start
from blt.errors import require
from blt.generation.patch_ends import Window
from blt.generation.sampling import (
    ANY_BYTES,
    CHARACTER_BOUNDARY,
    TRANSITIONS,
    Alphabet,
    SamplerFeatures,
    Sampling,
    by_spelling,
)
from blt.models.base import Model

Text = TypeVar("Text", str, bytes)
_HEALING_CONTEXT = 64
FinishReason = Literal["length", "stop", "eos", "cancelled", "error"]


class Variants(Counter[Hashable]):
    """Numbers equal requests as they come."""

    def __call__(self, request: Hashable) -> int:
        self[request] += 1
        return self[request] - 1


class Completion(Generic[Text]):
    """It grows as the engine steps. Text gives valid text, and bytes give any bytes."""

    def __init__(
        self, prompt: Text, sampling: Sampling, variant: int = 0, alternatives: int | None = None
    ) -> None:
        """`variant` tells equal requests apart. Nothing else about a batch affects the random numbers."""
        self.is_text = isinstance(prompt, str)
        whole = all(stop.decode(errors="ignore").encode() == stop for stop in sampling.stop)
        require(whole or not self.is_text, "With a text prompt, each stop string must be valid UTF-8.")
        self.prompt, self.sampling, self.alternatives = to_bytes(prompt), sampling, alternatives
        self.sampled: bytearray = bytearray()  # With a stop string, and a character that was cut short.
        self.finish_reason: FinishReason | None = None if sampling.max_new_bytes else "length"
        # On request, for each sampled byte and for EOS: its log-probability, and those of the likeliest.
        self.log_probs: list[float] = []
        self.top_log_probs: list[dict[bytes, float]] = []
        self.state = CHARACTER_BOUNDARY if self.is_text else ANY_BYTES
        self._whole = 0  # Bytes up to the last finished character.
        self._shown = 0
        seed = None if sampling.seed is None else f"{sampling.seed} {variant} ".encode() + self.prompt
        self._random = random.Random(seed)
        self._uniforms: list[float] = []

    @property
    def done(self) -> bool:
        return self.finish_reason is not None

    @property
    def prompt_bytes(self) -> int:
        return len(self.prompt)

    @property
    def new_bytes(self) -> int:
        return len(self.sampled)

    @property
    def text(self) -> Text:
        """All so far, short of a split character or what may become a stop string."""
        return self._part(0, self._safe_length())

    def take(self) -> Text:
        """What `text` has gained since the last call."""
        start, self._shown = self._shown, self._safe_length()
        return self._part(start, self._shown)

    def uniform(self, ahead: int = 0) -> float:
        """The random number for the next id or a later one, the same whenever it is asked for."""
        while len(self._uniforms) <= ahead:
            self._uniforms.append(self._random.random())
        return self._uniforms[ahead]

    def add(
        self, spelling: bytes, log_prob: float | None = None, top: dict[bytes, float] | None = None
    ) -> None:
        """The next id. EOS has no bytes."""
        del self._uniforms[:1]
        before = len(self.sampled)
        for byte in spelling:
            self._add_byte(byte)
            if self.finish_reason:
                break
        if not spelling:
            self.finish_reason = "eos"
        if log_prob is not None:
            # As in scoring, a token's log-probability goes to its last byte.
            earlier: bytes = bytes(self.sampled[before:-1])
            self.log_probs += [*[0.0] * len(earlier), log_prob]
            self.top_log_probs += [*({bytes([byte]): 0.0} for byte in earlier), top or {}]

    def _add_byte(self, byte: int) -> None:
        data, sampling = self.sampled, self.sampling
        data.append(byte)
        self.state = TRANSITIONS[self.state][byte]
        if self.state in (ANY_BYTES, CHARACTER_BOUNDARY):
            self._whole = len(data)
        if data.endswith(sampling.stop):
            self._whole = len(data) - max(len(stop) for stop in sampling.stop if data.endswith(stop))
            self.finish_reason = "stop"
        elif len(data) == sampling.max_new_bytes:
            self.finish_reason = "length"

    def _safe_length(self) -> int:
        undecided = [
            size
            for stop in (() if self.done else self.sampling.stop)
            for size in range(1, min(len(stop), len(self.sampled) + 1))
            if self.sampled.endswith(stop[:size])
        ]
        return min(self._whole, len(self.sampled) - max(undecided, default=0))

    def _part(self, start: int, stop: int) -> Text:
        data = bytes(self.sampled[start:stop])
        return data.decode() if self.is_text else data  # type: ignore[return-value]

    def __repr__(self) -> str:
        return f"Completion({self.text!r}, finish_reason={self.finish_reason!r})"


@dataclass(eq=False)
class RunningRequest:
    index: int
    completion: Completion[Any]
    window: Window = field(default_factory=lambda: Window([]))
    start: int = -1  # The window's first position in the text.
    closed: int = 0  # The patches that the latent model has seen.
    drafted: int = 0  # The last ids of the window, if they were guessed without the latest patches.
    waited: int = 0  # Steps since it came to need the latent model.

    @property
    def is_behind(self) -> bool:
        return self.closed < len(self.window.ends)

    def moves_window(self, alphabet: Alphabet, model: Model) -> bool:
        """Follows the window rule. If that gives the row a new window, it must be filled again."""
        completion, most = self.completion, model.config.whole_tokens or 0

        def fits(ids: list[int]) -> bool:
            return len(ids) <= most or model.config.tokens_in(ids) <= most

        if most and self.start <= 0:
            if self.start == 0 and fits(self.window.ids):
                return False
            readings = alphabet.windows(completion.prompt + completion.sampled, 0) if self.start else []
            if readings and all(map(fits, readings)):
                self.start, self.window = 0, Window(self._chosen(readings, model))
                return True
        start = window_start(len(completion.prompt) + len(completion.sampled), model.config.context)
        if start == self.start:
            return False
        readings = alphabet.windows(completion.prompt + completion.sampled, start)
        self.start, self.window = start, Window(self._chosen(readings, model))
        return True

    def _chosen(self, readings: list[list[int]], model: Model) -> list[int]:
        """Token healing: each reading is as likely as the model finds it, going by the last few ids."""
        if len(readings) == 1:
            return readings[0]
        common = sum(1 for _ in takewhile(lambda ids: len({*ids}) == 1, zip(*readings, strict=False)))
        skipped = max(common - _HEALING_CONTEXT, 1)
        tails = [Segment(np.array([ids[0], *ids[skipped:]]), unscored=common - skipped) for ids in readings]
        batch = Batch.pack(tails).to(model.device)
        losses = (model.losses_and_hits(batch)[0] * batch.scored).split(batch.segments.lengths)
        nats = np.array([each.sum().item() for each in losses])
        require(np.isfinite(nats).all(), "The model gives NaN: its weights are damaged or have diverged.")
        weights = self.completion.sampling.weights_of(-nats).tolist()
        # From the next id's random number, and yet independent of it.
        return random.Random(repr(self.completion.uniform())).choices(readings, weights)[0]

    def may_draft(self, context: int) -> bool:
        sampling, ids = self.completion.sampling, self.window.ids
        left = sampling.max_new_bytes - self.completion.new_bytes
        return self.drafted < min(sampling.draft, left - 1) and len(ids) < context and ids[-1] != EOS

    def drop_drafts(self) -> None:
        self.window.cut_to(len(self.window.ids) - self.drafted)
        self.closed, self.drafted = min(self.closed, len(self.window.ends)), 0

    def ids_up_to(self, ahead: int) -> list[int]:
        """With the first `ahead` of its drafts."""
        return self.window.ids[: len(self.window.ids) - self.drafted + ahead]

    def numbers(self, ahead: int) -> tuple[float, ...]:
        """What the sampler needs for the id after the first `ahead` drafts."""
        completion, sampling, state = self.completion, self.completion.sampling, self.completion.state
        for drafted in self.ids_up_to(ahead)[-ahead:] if ahead else ():
            state = TRANSITIONS[state][(drafted - BYTE_OFFSET) % 256]
        # With 0, a greedy row among others that draw takes the first of the likeliest.
        uniform = completion.uniform(ahead) if sampling.temperature else 0.0
        return 2 * state + sampling.allow_eos, uniform, *sampling.numbers

    def deliver(self, alphabet: Alphabet, result: list[float], alternatives: int | None) -> None:
        """`result` is a row of the sampler's columns, with that many `alternatives`."""
        spellings, wanted = alphabet.spellings, self.completion.alternatives
        if wanted is None or alternatives is None:
            self.completion.add(spellings[int(result[0])])
            return
        ids, values = result[3:][:wanted], result[3 + alternatives :][:wanted]
        self.completion.add(spellings[int(result[0])], result[2], by_spelling(spellings, ids, values))


def features_of(rows: Sequence[RunningRequest]) -> SamplerFeatures:
    options = [row.completion.sampling for row in rows]
    alternatives = [row.completion.alternatives for row in rows]
    return SamplerFeatures(
        any(each.temperature for each in options),
        any(each.ranks_ids for each in options),
        any(each.min_p for each in options),
        max((each for each in alternatives if each is not None), default=None),
    )


def repetition_factors(
    positions: Sequence[tuple[RunningRequest, int] | None], alphabet: Alphabet
) -> np.ndarray:
    """[n, vocab], for rows and how far ahead each is."""
    factors = np.ones((len(positions), len(alphabet.spellings)), np.float32)
    for index, position in enumerate(positions):
        if position:
            row, ahead = position
            factors[index] = row.completion.sampling.repetition_factors(row.ids_up_to(ahead), alphabet)
    return factors
