"""Chooses the next id from logits."""

import math
from dataclasses import dataclass

import numpy as np

from blt.batch import BYTE_OFFSET, EOS, VOCAB_SIZE
from blt.errors import require, require_positive


@dataclass(frozen=True)
class Sampling:
    max_new_bytes: int = 256
    temperature: float = 1.0  # 0 is greedy.
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: tuple[bytes, ...] = ()
    allow_eos: bool = True
    draft: int = 0  # Bytes to draft at a time in self-speculative decoding.

    def __post_init__(self) -> None:
        require_positive(self, "top_k")
        require(self.max_new_bytes >= 0, "max_new_bytes cannot be negative")
        require(0 <= self.temperature < math.inf, "temperature must be 0 or more")
        require(self.top_p is None or 0 < self.top_p <= 1, "top_p must be above 0 and at most 1")
        require(all(self.stop), "a stop string cannot be empty")
        require(self.draft >= 0, "draft cannot be negative")

    def choose(self, logits: np.ndarray, uniforms: list[float]) -> list[int]:
        """[rows, vocab] to an id a row. Each row's uniform number is its only source of chance."""
        require(logits.max() < math.inf, "The model gives NaN: its weights are damaged or have diverged.")
        if self.temperature == 0:
            return list(logits.argmax(-1).tolist())
        if self.top_k is None and self.top_p is None:
            return list(_draw(self._weights(logits), uniforms).tolist())
        order = np.argsort(-logits, axis=-1, kind="stable")[:, : self.top_k]
        weights = self._weights(np.take_along_axis(logits, order, -1))
        if self.top_p is not None:
            sums = weights.cumsum(-1)
            weights *= sums - weights < self.top_p * sums[:, -1:]
        return list(order[np.arange(len(order)), _draw(weights, uniforms)].tolist())

    def _weights(self, logits: np.ndarray) -> np.ndarray:
        shifted = logits.astype(np.float64) - logits.max(-1, keepdims=True)
        weights: np.ndarray = np.exp(shifted / self.temperature)
        return weights


def _draw(weights: np.ndarray, uniforms: list[float]) -> np.ndarray:
    sums = weights.cumsum(-1)
    return np.asarray((sums > np.array(uniforms)[:, None] * sums[:, -1:]).argmax(-1))


def _transitions() -> np.ndarray:
    """[state, id] to the next state, or -1 where the id may not come (Unicode's table 3-7)."""
    anything, boundary, one_left, two_left, three_left, after_e0, after_ed, after_f0, after_f4 = range(9)
    table = np.full((9, VOCAB_SIZE), -1)
    for state, first, last, following in (
        (anything, 0x00, 0xFF, anything),
        (boundary, 0x00, 0x7F, boundary),
        (boundary, 0xC2, 0xDF, one_left),
        (boundary, 0xE1, 0xEF, two_left),
        (boundary, 0xE0, 0xE0, after_e0),
        (boundary, 0xED, 0xED, after_ed),
        (boundary, 0xF0, 0xF0, after_f0),
        (boundary, 0xF1, 0xF3, three_left),
        (boundary, 0xF4, 0xF4, after_f4),
        (one_left, 0x80, 0xBF, boundary),
        (two_left, 0x80, 0xBF, one_left),
        (three_left, 0x80, 0xBF, two_left),
        (after_e0, 0xA0, 0xBF, one_left),
        (after_ed, 0x80, 0x9F, one_left),
        (after_f0, 0x90, 0xBF, two_left),
        (after_f4, 0x80, 0x8F, two_left),
    ):
        table[state, first + BYTE_OFFSET : last + BYTE_OFFSET + 1] = following
    table[[anything, boundary], EOS] = [anything, boundary]
    return table


ANY_BYTES, CHARACTER_BOUNDARY = 0, 1
TRANSITIONS = _transitions()


def penalties(allow_eos: bool) -> np.ndarray:
    """[state, id], to be added to the logits."""
    table = np.where(TRANSITIONS < 0, -np.inf, 0).astype(np.float32)
    if not allow_eos:
        table[:, EOS] = -np.inf
    return table
