"""Augmentations of the training text. Each is a function of the seed, the row and the epoch, so a resume repeats it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import PlainValidator

from blt.batch import BOS, BYTE_OFFSET, EOS, Document, Segment, byte_ids, to_bytes
from blt.config.plugins import TARGET, Plugin
from blt.errors import require
from blt.text.chat import MARK

# The paper's five ways of noising text (section 6.1).
Strategy = Literal["antspeak", "drop", "random_case", "repeat", "upper_case"]


def _chosen(text: str, fraction: float, rng: random.Random) -> set[int]:
    # Rounded at random, so that short texts also get their share.
    return set(rng.sample(range(len(text)), int(fraction * len(text) + rng.random())))


def _drop(text: str, rng: random.Random) -> str:
    dropped = _chosen(text, 0.1, rng)
    return "".join(character for index, character in enumerate(text) if index not in dropped) or text


def _random_case(text: str, rng: random.Random) -> str:
    upper = _chosen(text, 0.5, rng)
    return "".join(each.upper() if index in upper else each.lower() for index, each in enumerate(text))


def _repeat(text: str, rng: random.Random) -> str:
    repeated = _chosen(text, 0.2, rng)
    return "".join(each * (rng.randint(2, 4) if index in repeated else 1) for index, each in enumerate(text))


STRATEGIES: dict[Strategy, Callable[[str, random.Random], str]] = {
    "antspeak": lambda text, _: " ".join(text.upper()),
    "drop": _drop,
    "random_case": _random_case,
    "repeat": _repeat,
    "upper_case": lambda text, _: text.upper(),
}


def with_noise(text: str, strategy: Strategy, rng: random.Random) -> str:
    """White space at the edges is a task's delimiter, and stays."""
    return text.replace(core := text.strip(), STRATEGIES[strategy](core, rng), 1)


class Transform(ABC):
    @abstractmethod
    def __call__(self, document: Document, rng: random.Random) -> Document:
        """`document` is the part of one that lies in a row, or a whole pair. All chance must come from `rng`."""


class Noise(Transform):
    def __init__(self, share: float = 0.25, strategies: Sequence[Strategy] = tuple(STRATEGIES)) -> None:
        """So large a `share` of the texts each get one of the `strategies`."""
        require(
            isinstance(share, int | float) and 0 <= share <= 1, f"noise: share must be 0 to 1, not {share!r}."
        )
        require(
            isinstance(strategies, list | tuple)
            and strategies
            and all(each in tuple(STRATEGIES) for each in strategies),
            f"noise: strategies must be a list of some of {', '.join(STRATEGIES)}, not {strategies!r}.",
        )
        self.share, self.strategies = share, strategies

    def __call__(self, document: Document, rng: random.Random) -> Document:
        """Of a pair, only the prompt: a model should answer a noisy question in clean text."""
        if rng.random() >= self.share:
            return document
        data, size = bytes(document.data), document.prompt_bytes or len(document.data)
        noised = to_bytes(
            with_noise(data[:size].decode(errors="surrogateescape"), rng.choice(self.strategies), rng)
        )
        return Document(noised + data[size:], len(noised) if document.prompt_bytes else 0)


TRANSFORMS: dict[str, type[Transform]] = {"noise": Noise}


def _transforms(values: Any) -> tuple[Plugin, ...]:
    def plugin(value: Any) -> Plugin:
        if isinstance(value, Mapping) and TARGET not in value and "name" in value:
            value = {TARGET if key == "name" else key: each for key, each in value.items()}
        found = Plugin(value) if isinstance(value, str) else Plugin.of(value)
        require(
            found.target in TRANSFORMS or "." in found.target,
            f"a transform is {', '.join(TRANSFORMS)} or {{{TARGET}: my_file.MyClass}}, not {found.target!r}",
        )
        return found

    return tuple(
        map(plugin, values if isinstance(values, list | tuple) else [] if values is None else [values])
    )


# Each is a name, or a mapping with a `name` or a `_target_` beside its options.
Transforms = Annotated[tuple[Plugin, ...], PlainValidator(_transforms)]


def built(plugins: Sequence[Plugin]) -> list[Transform]:
    named = (
        Plugin(f"{__name__}.{TRANSFORMS[each.target].__name__}", each.options)
        if each.target in TRANSFORMS
        else each
        for each in plugins
    )
    return [each.build(Transform) for each in named]  # type: ignore[type-abstract]


def transformed(
    row: Sequence[Segment], transforms: Sequence[Transform], rng: random.Random, context: int
) -> list[Segment]:
    """A row that has grown is cut to the context. A pair is never cut: where it would not fit, it stays as it was."""
    segments: list[Segment] = []
    spare = context - sum(map(len, row))
    for segment in row:
        changed = _changed(segment, transforms, rng)
        if len(changed) > len(segment) + spare:
            changed = segment if changed.unscored else Segment(changed.ids[: len(segment) + spare + 1])
        segments.append(changed)
        spare -= len(changed) - len(segment)
    return segments


def _changed(segment: Segment, transforms: Sequence[Transform], rng: random.Random) -> Segment:
    ids, is_byte = segment.ids, segment.ids >= BYTE_OFFSET
    document = original = Document((ids[is_byte] - BYTE_OFFSET).astype(np.uint8).tobytes(), segment.unscored)
    if segment.gaps or (segment.unscored and MARK in original.data):
        return segment  # A conversation, whose template must stay as it is.
    for transform in transforms:
        document = transform(document, rng)
        require(
            isinstance(document, Document)
            and isinstance(document.data, bytes)
            and 0 <= document.prompt_bytes <= len(document.data),
            f"{type(transform).__name__} must return a blt.Document of bytes, with its prompt within them.",
        )
    new = np.concatenate([ids[:1][ids[:1] == BOS], byte_ids(document.data), ids[-1:][ids[-1:] == EOS]])
    return Segment(new, max(document.prompt_bytes - int(ids[0] != BOS), 0)) if len(new) > 1 else segment
