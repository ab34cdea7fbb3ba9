"""A request while it has a row of the engine."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from blt.batch import BYTE_OFFSET, EOS
from blt.inference.alphabet import TRANSITIONS, Alphabet, by_spelling
from blt.inference.completion import Completion
from blt.inference.sampling import Needs
from blt.inference.windows import window_start
from blt.models.base import ModelConfig
from blt.patching.stream import Window


@dataclass(eq=False)
class Row:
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

    def moves_window(self, alphabet: Alphabet, config: ModelConfig) -> bool:
        """Follows the window rule. If that gives the row a new window, it must be filled again."""
        completion, context, is_new = self.completion, config.context, self.start < 0
        if config.whole_tokens and self.start <= 0:
            ids = alphabet.window(completion.prompt + completion.sampled, 0) if is_new else self.window.ids
            if len(ids) <= config.whole_tokens:
                self.start, self.window = 0, Window(ids) if is_new else self.window
                return is_new
        start = window_start(len(completion.prompt) + len(completion.sampled), context)
        if start == self.start:
            return False
        self.start, self.window = (
            start,
            Window(alphabet.window(completion.prompt + completion.sampled, start)),
        )
        return True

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
            state = TRANSITIONS[state][drafted - BYTE_OFFSET]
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


def needs_of(rows: Sequence[Row]) -> Needs:
    options = [row.completion.sampling for row in rows]
    alternatives = [row.completion.alternatives for row in rows]
    return Needs(
        any(each.temperature for each in options),
        any(each.ranks_ids for each in options),
        any(each.min_p for each in options),
        max((each for each in alternatives if each is not None), default=None),
    )


def repetition_factors(positions: Sequence[tuple[Row, int] | None], alphabet: Alphabet) -> np.ndarray:
    """[n, vocab], for rows and how far ahead each is."""
    factors = np.ones((len(positions), len(alphabet.spellings)), np.float32)
    for index, position in enumerate(positions):
        if position:
            row, ahead = position
            factors[index] = row.completion.sampling.repetition_factors(row.ids_up_to(ahead), alphabet)
    return factors
