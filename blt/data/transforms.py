"""Augmentations of the training text. Each is a function of the seed, the row and the epoch, so a resume repeats it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import PlainValidator

from blt.batch import BOS, BYTE_OFFSET, EOS, Segment, byte_ids, to_bytes
from blt.config.plugins import TARGET, Plugin
from blt.data.labels import with_words_changed
from blt.documents import Document, Labelled
from blt.errors import require
from blt.text.chat import MARK

_FEW_BASES = 32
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
        """`document` is the part of one that lies in a row, a whole pair, or what one label is for.

        All chance must come from `rng`.
        """


class WholeDocument(Document):
    """What a transform returns if its result must be read from BOS to EOS, with nothing cut off."""


def _checked_share(name: str, share: float) -> float:
    require(
        isinstance(share, int | float) and 0 <= share <= 1, f"{name}: share must be 0 to 1, not {share!r}."
    )
    return share


class Noise(Transform):
    def __init__(self, share: float = 0.25, strategies: Sequence[Strategy] = tuple(STRATEGIES)) -> None:
        """So large a `share` of the texts each get one of the `strategies`."""
        require(
            isinstance(strategies, list | tuple)
            and strategies
            and all(each in tuple(STRATEGIES) for each in strategies),
            f"noise: strategies must be a list of some of {', '.join(STRATEGIES)}, not {strategies!r}.",
        )
        self.share, self.strategies = _checked_share("noise", share), strategies

    def __call__(self, document: Document, rng: random.Random) -> Document:
        """Of a pair, only the prompt: a model should answer a noisy question in clean text."""
        if rng.random() >= self.share:
            return document
        data, size = bytes(document.data), document.prompt_bytes or len(document.data)
        noised = to_bytes(
            with_noise(data[:size].decode(errors="surrogateescape"), rng.choice(self.strategies), rng)
        )
        return Document(noised + data[size:], len(noised) if document.prompt_bytes else 0)


def filling_prompt(suffix: bytes) -> bytes:
    """What stands before the text whose middle is to be filled in. Valid UTF-8 holds neither mark."""
    return b"\xfd" + suffix + b"\xfe"


class FillInTheMiddle(Transform):
    """Moves a text's end to the front, so that the middle follows the start with nothing between (arXiv:2207.14255)."""

    def __init__(self, share: float = 0.5) -> None:
        self.share = _checked_share("fill_in_the_middle", share)

    def __call__(self, document: Document, rng: random.Random) -> Document:
        if document.prompt_bytes or rng.random() >= self.share:
            return document
        text = bytes(document.data).decode(errors="surrogateescape")
        # The prefix and the middle look alike, so only the later of two random cuts shows.
        cut = max(int(rng.random() * (len(text) + 1)) for _ in range(2))
        return WholeDocument(filling_prompt(to_bytes(text[cut:])) + to_bytes(text[:cut]))


class ReverseComplement(Transform):
    """The other strand of DNA or RNA, with IUPAC's codes and their case."""

    def __init__(self, share: float = 0.5) -> None:
        self.share = _checked_share("reverse_complement", share)

    def __call__(self, document: Document, rng: random.Random) -> Document:
        if document.prompt_bytes or rng.random() >= self.share:
            return document
        data = bytes(document.data)
        require(
            len(data.translate(None, b"ACGTUNacgtun-.")) <= max(len(data) // 2, _FEW_BASES),
            f"reverse_complement is for DNA and RNA, and not for {data[:40]!r}.",
        )
        is_rna = b"U" in data.upper() and b"T" not in data.upper()
        bases, others = b"ACGTURYKMBDHV", (b"U" if is_rna else b"T") + b"GCAAYRMKVHDB"
        strand = data.strip()
        table = bytes.maketrans(bases + bases.lower(), others + others.lower())
        return Document(data.replace(strand, strand.translate(table)[::-1], 1))


TRANSFORMS: dict[str, type[Transform]] = {
    "noise": Noise,
    "fill_in_the_middle": FillInTheMiddle,
    "reverse_complement": ReverseComplement,
}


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
    """A text that has grown is cut to fit. A pair or a labelled text is never cut: if need be, it stays as it was.

    A `WholeDocument` takes its room from the end of the row.
    """
    segments: list[Segment] = []
    left, spare = context, context - sum(map(len, row))
    for segment in row:
        state, room = rng.getstate(), min(len(segment) + spare if spare > 0 else len(segment), left)
        changed, is_whole = _changed(segment, transforms, rng)
        if is_whole and 0 < (excess := len(changed) - left) < len(segment) - 1:
            rng.setstate(state)
            changed, is_whole = _changed(Segment(segment.ids[: -excess - 1]), transforms, rng)
        if len(changed) > (left if is_whole else room):
            stays = is_whole or changed.unscored or changed.labels
            changed = segment if stays else changed
            changed = changed if len(changed) <= room else Segment(changed.ids[: room + 1])
        segments += [changed] * bool(len(changed))
        left, spare = left - len(changed), spare - len(changed) + len(segment)
    return segments


def _changed(segment: Segment, transforms: Sequence[Transform], rng: random.Random) -> tuple[Segment, bool]:
    """And whether it is a `WholeDocument`."""
    ids, is_byte = segment.ids, segment.ids >= BYTE_OFFSET
    data = (ids[is_byte] - BYTE_OFFSET).astype(np.uint8).tobytes()
    if segment.gaps or (segment.unscored and MARK in data):
        return segment, False  # A conversation, whose template must stay as it is.
    if segment.labels:
        labelled = with_words_changed(
            Labelled.of(data, segment.labels),
            lambda word: bytes(_after(transforms, Document(word), rng).data),
        )
        return Segment.labelled(labelled), False
    document = _after(transforms, Document(data, segment.unscored), rng)
    if isinstance(document, WholeDocument):
        return Segment.of(document.data, scored_from=document.prompt_bytes), True
    new = np.concatenate([ids[:1][ids[:1] == BOS], byte_ids(document.data), ids[-1:][ids[-1:] == EOS]])
    return (
        Segment(new, max(document.prompt_bytes - int(ids[0] != BOS), 0)) if len(new) > 1 else segment
    ), False


def _after(transforms: Sequence[Transform], document: Document, rng: random.Random) -> Document:
    is_whole = False
    for transform in transforms:
        document = transform(document, rng)
        require(
            isinstance(document, Document)
            and isinstance(document.data, bytes)
            and 0 <= document.prompt_bytes <= len(document.data),
            f"{type(transform).__name__} must return a blt.Document of bytes, with its prompt within them.",
        )
        is_whole |= isinstance(document, WholeDocument)
    return WholeDocument(*document) if is_whole else document
