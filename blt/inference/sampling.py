"""Chooses the next id from logits. Each row has its own options, and its own uniform number as its only chance."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from blt.batch import to_bytes
from blt.errors import require, require_at_most, require_positive
from blt.inference.alphabet import Alphabet
from blt.nn.stepping import Array, Arrays, log_softmax
from blt.schema import parse

_COLDEST = 1e-100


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
    min_p: float = 0.0  # Of the likeliest id's probability.
    repetition_penalty: float = 1.0
    repetition_length: int | None = None  # By default 4 bytes, or one token.

    def __post_init__(self) -> None:
        require_positive(self, "top_k", "repetition_length")
        require_at_most(self, repetition_length=256)
        require(self.max_new_bytes >= 0, "max_new_bytes cannot be negative")
        require(0 <= self.temperature < math.inf, "temperature must be 0 or more")
        require(self.top_p is None or 0 < self.top_p <= 1, "top_p must be above 0 and at most 1")
        require(0 <= self.min_p <= 1, "min_p must be 0 to 1")
        require(0.01 <= self.repetition_penalty <= 100, "repetition_penalty must be 0.01 to 100")
        require(all(self.stop), "a stop string cannot be empty")
        require(self.draft >= 0, "draft cannot be negative")

    @classmethod
    def of(cls, max_new_bytes: int, options: dict[str, Any]) -> Self:
        stop = options.get("stop") or ()
        stops = [to_bytes(each) for each in (stop if isinstance(stop, list | tuple | set) else [stop])]
        return parse(cls, options | {"max_new_bytes": max_new_bytes, "stop": stops})

    @cached_property
    def ranks_ids(self) -> bool:
        return bool(self.temperature and (self.top_k or self.top_p))

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        """As `Sampler` reads them."""
        # Beside rows that rank their ids, one that does not keeps them in their own order, and must keep them all.
        top_k, top_p = (self.top_k, self.top_p) if self.ranks_ids else (None, None)
        return (
            max(self.temperature, _COLDEST),
            self.ranks_ids,
            min(top_k or 2**53, 2**53),
            top_p or 2.0,
            self.min_p,
        )

    def repetition_factors(self, ids: Sequence[int], alphabet: Alphabet) -> np.ndarray:
        """[vocab]: the penalty for each id that would complete a run which stands in `ids` already, and 1 for the rest."""
        factors, length = (
            np.ones(len(alphabet.spellings), np.float32),
            self.repetition_length or alphabet.repeat_length,
        )
        if self.repetition_penalty != 1 and len(ids) >= length:
            runs = sliding_window_view(np.array(ids), length)
            factors[runs[(runs[:, :-1] == runs[-1, 1:]).all(1), -1]] = self.repetition_penalty
        return factors


class Needs(NamedTuple):
    """What any row of a step asks for. The rest is left out."""

    draws: bool = False
    ranks_ids: bool = False
    has_min_p: bool = False
    alternatives: int | None = None  # None for no log-probabilities at all.


class Sampler:
    def __init__(self, alphabet: Alphabet, arrays: Arrays) -> None:
        self.xp = arrays.xp
        self.penalties = arrays.twin(torch.from_numpy(alphabet.penalties).to(arrays.device))
        self.ids = arrays.twin(torch.arange(len(alphabet.spellings), device=arrays.device))

    def __call__(
        self, logits: Array, numbers: Array, factors: Array | None, needs: Needs
    ) -> tuple[Array, list[Array]]:
        """`numbers` is [7, n]: a row of the penalties, the uniform number, and `Sampling.numbers`.

        Returns the ids, and what the host is to know of them, in columns: whether the logits were sound, and on request
        each id's log-probability, the likeliest ids and theirs.
        """
        xp = self.xp
        logits = xp.asarray(logits, dtype=xp.float32)
        scores = logits if factors is None else xp.where(logits > 0, logits / factors, logits * factors)
        scores = scores + self.penalties[xp.asarray(numbers[0], dtype=xp.int64)]
        highest = xp.amax(scores, -1)[:, None]
        ids = self._draw(scores, highest, numbers[1:, :, None], needs) if needs.draws else scores.argmax(-1)
        columns = [ids[:, None], highest]
        if needs.alternatives is not None:
            log_probs, rows = log_softmax(logits, xp), _row_numbers(ids, xp)
            best = (
                xp.argsort(-logits, stable=True)[:, : needs.alternatives]
                if needs.alternatives
                else rows[:, :0]
            )
            columns += [log_probs[rows, ids[:, None]], best, log_probs[rows, best]]
        return ids, columns

    def _draw(self, scores: Array, highest: Array, numbers: Array, needs: Needs) -> Array:
        xp = self.xp
        uniform, temperature, is_ranked, top_k, top_p, min_p = numbers
        weights = xp.exp((xp.asarray(scores, dtype=xp.float64) - highest) / temperature)
        if needs.ranks_ids:
            rows, order = (
                _row_numbers(uniform[:, 0], xp),
                xp.argsort(xp.where(is_ranked > 0, -scores, 0), stable=True),
            )
            weights = weights[rows, order] * (self.ids < top_k)
            sums = weights.cumsum(-1)
            weights = weights * (sums - weights < top_p * sums[:, -1:])
        if needs.has_min_p:
            weights = weights * (weights >= min_p)
        sums = weights.cumsum(-1)
        drawn = (sums <= uniform * sums[:, -1:]).sum(-1)
        return order[rows[:, 0], drawn] if needs.ranks_ids else drawn


def _row_numbers(like: Array, xp: Any) -> Array:
    """[n, 1]."""
    return xp.arange(len(like), device=like.device)[:, None]
