"""One request to the engine: what steers it, where it stops, and how much of it is safe to show."""

import random
from collections import Counter
from collections.abc import Hashable
from typing import Generic, Literal, TypeVar

import numpy as np
import torch

from blt.batch import to_bytes
from blt.data.transforms import filling_prompt
from blt.errors import require
from blt.generation.constraints import Constraint
from blt.generation.sampling import (
    ANY_BYTES,
    CHARACTER_BOUNDARY,
    TRANSITIONS,
    Alphabet,
    Sampling,
)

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
        # What the model reads first.
        self.before = filling_prompt(sampling.suffix) if sampling.suffix else b""
        self.most_bytes = sampling.max_new_bytes
        self.constraint: Constraint | None = None
        self.is_unmet = False  # Whether the length has ended it before its constraint was met.
        self._biases: np.ndarray | None = None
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

    def begin(self, alphabet: Alphabet, context: int) -> None:
        """As it joins an engine."""
        if self.before:  # A later window would not hold the suffix.
            self.most_bytes = min(self.most_bytes, context - len(self.before) - len(self.prompt))
        if self.sampling.logit_bias:
            self._biases = alphabet.biases_of(self.sampling.logit_bias)
        if self.sampling.grammar and not self.constraint:
            self.constraint = Constraint(self.sampling.grammar, alphabet.spellings, alphabet.end_ids)
            self.finish_reason = "stop" if self.constraint.is_complete else self.finish_reason
            self.is_unmet = self.done and not self.constraint.matches

    def readings(self, alphabet: Alphabet, start: int) -> list[list[int]]:
        """The model's inputs from position `start` on, for each way of reading the text's end."""
        return alphabet.windows(self.before + self.prompt + self.sampled, start)

    def biases(self, logits: np.ndarray | None) -> np.ndarray | float:
        """For the next id. The model's `logits` are given if there is a processor."""
        biases: np.ndarray | float = self.constraint.biases() if self.constraint else 0.0
        if self._biases is not None:
            biases = biases + self._biases
        if (process := self.sampling.logits_processor) and logits is not None:
            result = process(bytes(self.sampled), torch.tensor(logits))
            require(
                isinstance(result, torch.Tensor)
                and result.shape == logits.shape
                and bool((result < np.inf).all()),
                f"logits_processor must return a tensor of {len(logits):,} logits, none of them NaN or +inf.",
            )
            biases = biases + (result.float().numpy() - logits)
        return biases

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
        elif self.constraint:
            self._follow(self.constraint, bytes(self.sampled[before:]), spelling)
        if log_prob is not None:
            # As in scoring, a token's log-probability goes to its last byte.
            earlier: bytes = bytes(self.sampled[before:-1])
            self.log_probs += [*[0.0] * len(earlier), log_prob]
            self.top_log_probs += [*({bytes([byte]): 0.0} for byte in earlier), top or {}]

    def _follow(self, constraint: Constraint, kept: bytes, spelling: bytes) -> None:
        if kept == spelling:
            constraint.add(spelling)
            self.finish_reason = "stop" if constraint.is_complete else self.finish_reason
        if self.finish_reason == "length":  # It may have cut a token or a character short.
            is_whole = kept == spelling and self._whole == len(self.sampled)
            self.is_unmet = not (
                constraint.matches if is_whole else constraint.accepts(bytes(self.sampled[: self._whole]))
            )

    def _add_byte(self, byte: int) -> None:
        data, sampling = self.sampled, self.sampling
        data.append(byte)
        self.state = TRANSITIONS[self.state][byte]
        if self.state in (ANY_BYTES, CHARACTER_BOUNDARY):
            self._whole = len(data)
        if data.endswith(sampling.stop):
            self._whole = len(data) - max(len(stop) for stop in sampling.stop if data.endswith(stop))
            self.finish_reason = "stop"
        elif len(data) == self.most_bytes:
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
