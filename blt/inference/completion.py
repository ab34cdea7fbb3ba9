"""One request to the engine: where it stops, and how much of it is safe to show."""

import random
from collections import Counter
from collections.abc import Hashable
from typing import Generic, Literal, TypeVar

from blt.batch import to_bytes
from blt.errors import require
from blt.inference.alphabet import ANY_BYTES, CHARACTER_BOUNDARY, TRANSITIONS
from blt.inference.sampling import Sampling

Text = TypeVar("Text", str, bytes)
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
