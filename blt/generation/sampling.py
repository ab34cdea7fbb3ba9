"""Chooses the next id, a byte or a token, among those that keep the text valid.

Each request has its own options, and its own uniform number as its only chance.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import BeforeValidator
from torch import Tensor

from blt.batch import BOS, BYTE_OFFSET, EOS, VOCAB_SIZE, byte_ids, to_bytes
from blt.config.schema import parse
from blt.errors import require, require_at_most, require_positive
from blt.generation.constraints import grammar_of, schema_text
from blt.nn.cache import Array, ArrayBackend, log_softmax
from blt.patching.base import Patcher

# The states of UTF-8. The others lie within a character.
ANY_BYTES, CHARACTER_BOUNDARY = 0, 1
STATES = 9
_TOKEN_BYTES = 4
_COLDEST = 1e-100


def _transitions() -> np.ndarray:
    """[state, byte] to the next state, or -1 where the byte may not come (Unicode's table 3-7). Row -1 stays -1."""
    anything, boundary, one_left, two_left, three_left, after_e0, after_ed, after_f0, after_f4 = range(STATES)
    table = np.full((STATES + 1, 256), -1, np.int8)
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
        table[state, first : last + 1] = following
    return table


TRANSITIONS: list[list[int]] = _transitions().tolist()


class Alphabet:
    def __init__(
        self,
        spellings: Sequence[bytes],
        readings: Callable[[int, bytes], list[list[int]]],
        end_ids: Sequence[int],
        id_bytes: int,
    ) -> None:
        """`id_bytes` is about how many bytes an id stands for."""
        spellings = list(spellings)
        for each in end_ids:
            spellings[each] = b""
        self.spellings, self.readings, self.end_ids, self.id_bytes = spellings, readings, end_ids, id_bytes
        # The ids that make a repetition, unless the user says. Nearly every single byte has come before.
        self.repeat_length = _TOKEN_BYTES // id_bytes
        sizes, table = np.array([*map(len, spellings)]), _transitions()
        text, starts = np.frombuffer(b"".join(spellings), np.uint8), sizes.cumsum() - sizes
        states = np.where(sizes > 0, np.arange(STATES)[:, None], -1)
        for place in range(sizes.max()):
            (going,) = (sizes > place).nonzero()
            states[:, going] = table[states[:, going], text[starts[going] + place]]
        # [2 · state + whether EOS is allowed, id]: to be added to the logits.
        self.penalties = np.where(states < 0, np.float32(-np.inf), np.float32(0)).repeat(2, axis=0)
        self.penalties[np.ix_([2 * ANY_BYTES + 1, 2 * CHARACTER_BOUNDARY + 1], end_ids)] = 0

    def biases_of(self, by_byte_id: Mapping[int, float]) -> np.ndarray:
        """[ids], from biases for a byte model's ids. A token has the sum of its bytes'."""
        table = np.zeros(VOCAB_SIZE, np.float32)
        table[list(by_byte_id)] = list(by_byte_id.values())
        owners = np.arange(len(self.spellings)).repeat([*map(len, self.spellings)])
        biases = np.bincount(owners, table[byte_ids(b"".join(self.spellings))], len(self.spellings))
        biases[list(self.end_ids)] = table[EOS]
        return biases.astype(np.float32)

    def windows(self, text: bytes, start: int) -> list[list[int]]:
        """The inputs from position `start` on, for each way of reading the text's end."""
        return self.readings(text[start - 1] + BYTE_OFFSET if start else BOS, text[start:])


BYTES = Alphabet(
    [b""] * BYTE_OFFSET + [bytes([byte]) for byte in range(256)],
    lambda first, data: [[first, *byte_ids(data).tolist()]],
    [EOS],
    1,
)


def by_spelling(
    spellings: Sequence[bytes], ids: Iterable[float], values: Iterable[float]
) -> dict[bytes, float]:
    """Of ids that are spelt alike, such as all those with no bytes, the first stands for the rest."""
    found: dict[bytes, float] = {}
    for each, value in zip(ids, values, strict=True):
        found.setdefault(spellings[int(each)], value)
    return found


def alphabet_of(patcher: Patcher | None) -> Alphabet:
    tokens = patcher.token_vocabulary() if patcher else None
    return Alphabet(tokens.spellings, tokens.readings, tokens.end_ids, tokens.id_bytes) if tokens else BYTES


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
    regex: str | None = None
    choices: tuple[str, ...] | None = None
    json_schema: Annotated[str, BeforeValidator(schema_text)] | None = None
    logit_bias: dict[int, float] | None = field(default=None, hash=False)  # By a byte model's ids.
    logits_processor: Callable[[bytes, Tensor], Tensor] | None = None
    suffix: Annotated[bytes, BeforeValidator(to_bytes)] | None = None  # What is to follow the new text.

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
        require(
            all(
                (each == EOS or BYTE_OFFSET <= each < VOCAB_SIZE) and abs(bias) <= 100
                for each, bias in (self.logit_bias or {}).items()
            ),
            f"logit_bias takes -100 to 100 for each id. An id is a byte's value plus {BYTE_OFFSET}, or {EOS} for the end",
        )
        require(
            not (self.grammar and self.stop),
            "a stop string would cut the text short of its constraint. Leave it out",
        )

    @cached_property
    def grammar(self) -> str | None:
        return grammar_of(self.regex, self.choices, self.json_schema)

    @cached_property
    def is_steered(self) -> bool:
        """Whether the host must see each id before the next can be chosen."""
        return bool(self.grammar or self.logits_processor)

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

    def weights_of(self, scores: np.ndarray) -> np.ndarray:
        """For a draw on the host, among a few things with these log-probabilities."""
        ranked = np.argsort(-scores, kind="stable")[: self.top_k if self.temperature else 1]
        own = np.exp((scores[ranked] - scores.max()) / max(self.temperature, _COLDEST))
        weights = np.zeros(len(scores))
        weights[ranked] = own * (own >= self.min_p) * (own.cumsum() - own < (self.top_p or 2) * own.sum())
        return weights

    @cached_property
    def adjusts_logits(self) -> bool:
        return bool(self.is_steered or self.logit_bias or self.repetition_penalty != 1)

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


class SamplerFeatures(NamedTuple):
    """What any row of a step asks for. The rest is left out."""

    draws: bool = False
    ranks_ids: bool = False
    has_min_p: bool = False
    alternatives: int | None = None  # None for no log-probabilities at all.


class Sampler:
    def __init__(self, alphabet: Alphabet, arrays: ArrayBackend) -> None:
        self.xp = arrays.xp
        self.penalties = arrays.twin(torch.from_numpy(alphabet.penalties).to(arrays.device))
        self.ids = arrays.twin(torch.arange(len(alphabet.spellings), device=arrays.device))

    def __call__(
        self, logits: Array, numbers: Array, adjustments: Array | None, features: SamplerFeatures
    ) -> tuple[Array, list[Array]]:
        """`numbers` is [7, n]: a row of the penalties, the uniform number, and `Sampling.numbers`.
        `adjustments` is [1 or 2, n, vocab]: biases, and then any repetition factors.

        Returns the ids, and what the host is to know of them, in columns: whether the logits were sound, and on request
        each id's log-probability, the likeliest ids and theirs.
        """
        xp = self.xp
        logits = xp.asarray(logits, dtype=xp.float32)
        scores = logits
        if adjustments is not None:
            if len(adjustments) > 1:
                scores = xp.where(logits > 0, logits / adjustments[1], logits * adjustments[1])
            scores = scores + adjustments[0]
        scores = scores + self.penalties[xp.asarray(numbers[0], dtype=xp.int64)]
        highest = xp.amax(scores, -1)[:, None]
        ids = (
            self._draw(scores, highest, numbers[1:, :, None], features)
            if features.draws
            else scores.argmax(-1)
        )
        columns = [ids[:, None], highest]
        if features.alternatives is not None:
            log_probs, rows = log_softmax(logits, xp), _row_numbers(ids, xp)
            best = (
                xp.argsort(-logits, stable=True)[:, : features.alternatives]
                if features.alternatives
                else rows[:, :0]
            )
            columns += [log_probs[rows, ids[:, None]], best, log_probs[rows, best]]
        return ids, columns

    def _draw(self, scores: Array, highest: Array, numbers: Array, features: SamplerFeatures) -> Array:
        xp = self.xp
        uniform, temperature, is_ranked, top_k, top_p, min_p = numbers
        weights = xp.exp((xp.asarray(scores, dtype=xp.float64) - highest) / temperature)
        if features.ranks_ids:
            rows, order = (
                _row_numbers(uniform[:, 0], xp),
                xp.argsort(xp.where(is_ranked > 0, -scores, 0), stable=True),
            )
            weights = weights[rows, order] * (self.ids < top_k)
            sums = weights.cumsum(-1)
            weights = weights * (sums - weights < top_p * sums[:, -1:])
        if features.has_min_p:
            weights = weights * (weights >= min_p)
        sums = weights.cumsum(-1)
        drawn = (sums <= uniform * sums[:, -1:]).sum(-1)
        return order[rows[:, 0], drawn] if features.ranks_ids else drawn


def _row_numbers(like: Array, xp: Any) -> Array:
    """[n, 1]."""
    return xp.arange(len(like), device=like.device)[:, None]
