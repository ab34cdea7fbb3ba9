"""The ids that a model generates, bytes or tokens, and which of them keep its text valid."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from blt.batch import BOS, BYTE_OFFSET, EOS, byte_ids
from blt.patching.base import Patcher

# The states of UTF-8. The others lie within a character.
ANY_BYTES, CHARACTER_BOUNDARY = 0, 1
STATES = 9
_TOKEN_BYTES = 4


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
        inputs: Callable[[int, bytes], list[int]],
        end_ids: Sequence[int],
        id_bytes: int,
    ) -> None:
        """`id_bytes` is about how many bytes an id stands for."""
        spellings = list(spellings)
        for each in end_ids:
            spellings[each] = b""
        self.spellings, self.inputs, self.id_bytes = spellings, inputs, id_bytes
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

    def window(self, text: bytes, start: int) -> list[int]:
        """The inputs from position `start` on."""
        return self.inputs(text[start - 1] + BYTE_OFFSET if start else BOS, text[start:])


BYTES = Alphabet(
    [b""] * BYTE_OFFSET + [bytes([byte]) for byte in range(256)],
    lambda first, data: [first, *byte_ids(data).tolist()],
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
    return Alphabet(tokens.spellings, tokens.inputs, tokens.end_ids, _TOKEN_BYTES) if tokens else BYTES
