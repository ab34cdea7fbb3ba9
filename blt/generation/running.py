"""A request while it has a row of the engine: its window, its drafts, and what the sampler needs of it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import numpy as np

from blt.batch import BYTE_OFFSET, EOS, Batch, Segment
from blt.data.windows import window_start
from blt.errors import GIVES_NAN, require
from blt.generation.completion import Completion
from blt.generation.patch_ends import Window
from blt.generation.sampling import (
    TRANSITIONS,
    Alphabet,
    SamplerFeatures,
    by_spelling,
)
from blt.models.base import Model

_HEALING_CONTEXT = 64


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
            readings = completion.readings(alphabet, 0) if self.start else []
            if readings and all(map(fits, readings)):
                self.start, self.window = 0, Window(chosen_reading(readings, model, completion))
                return True
        start = window_start(
            len(completion.before) + len(completion.prompt) + len(completion.sampled), model.config.context
        )
        if start == self.start:
            return False
        readings = completion.readings(alphabet, start)
        self.start, self.window = start, Window(chosen_reading(readings, model, completion))
        return True

    def may_draft(self, context: int) -> bool:
        sampling, ids = self.completion.sampling, self.window.ids
        left = 0 if sampling.is_steered else self.completion.most_bytes - self.completion.new_bytes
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


def chosen_reading(readings: list[list[int]], model: Model, completion: Completion[Any]) -> list[int]:
    """Token healing: each reading is as likely as the model finds it, going by the last few ids."""
    if len(readings) == 1:
        return readings[0]
    common = sum(1 for _ in takewhile(lambda ids: len({*ids}) == 1, zip(*readings, strict=False)))
    skipped = max(common - _HEALING_CONTEXT, 1)
    tails = [Segment(np.array([ids[0], *ids[skipped:]]), unscored=common - skipped) for ids in readings]
    batch = Batch.pack(tails).to(model.device)
    losses = (model.losses_and_hits(batch)[0] * batch.scored).split(batch.segments.lengths)
    nats = np.array([each.sum().item() for each in losses])
    require(np.isfinite(nats).all(), GIVES_NAN)
    weights = completion.sampling.weights_of(-nats).tolist()
    # From the next id's random number, and yet independent of it.
    return random.Random(repr(completion.uniform())).choices(readings, weights)[0]


def features_of(rows: Sequence[RunningRequest]) -> SamplerFeatures:
    options = [row.completion.sampling for row in rows]
    alternatives = [row.completion.alternatives for row in rows]
    return SamplerFeatures(
        any(each.temperature for each in options),
        any(each.ranks_ids for each in options),
        any(each.min_p for each in options),
        max((each for each in alternatives if each is not None), default=None),
    )


def adjustments(
    positions: Sequence[tuple[RunningRequest, int] | None],
    alphabet: Alphabet,
    logits: np.ndarray | None = None,
) -> list[np.ndarray]:
    """For the sampler, of rows and how far ahead each is. Empty if none needs any."""
    wanted = [
        (index, *each)
        for index, each in enumerate(positions)
        if each and each[0].completion.sampling.adjusts_logits
    ]
    if not wanted:
        return []
    has_factors = any(row.completion.sampling.repetition_penalty != 1 for _, row, _ in wanted)
    found = np.zeros((1 + has_factors, len(positions), len(alphabet.spellings)), np.float32)
    found[1:] = 1
    for index, row, ahead in wanted:
        found[0, index] = row.completion.biases(None if logits is None else logits[index])
        if has_factors:
            found[1, index] = row.completion.sampling.repetition_factors(row.ids_up_to(ahead), alphabet)
    return [found]
