"""A document is bytes, with the parts that are context only, and any labels."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, Self

import numpy as np

ByteData = bytes | np.ndarray
LabelUnit = Literal["text", "word", "byte"]


class Label(NamedTuple):
    """Of a document's bytes from `start` to `stop`."""

    start: int
    stop: int
    name: str


class Document(NamedTuple):
    data: ByteData
    prompt_bytes: int = 0  # Context only: not scored.

    @property
    def gaps(self) -> Sequence[tuple[int, int]]:
        """The starts and stops of later bytes that are context only. EOS is scored in the place of each one's first."""
        return ()

    @property
    def labels(self) -> Sequence[Label]:
        return ()


class Labelled(Document):
    """It is always read whole."""

    labels: Sequence[Label] = ()

    @classmethod
    def of(cls, data: ByteData, labels: Sequence[Label]) -> Self:
        document = cls(data)
        document.labels = labels
        return document


class Dialogue(Document):
    """Its gaps are the turns between its replies. They are no field, so that it unpacks as any document does."""

    gaps: Sequence[tuple[int, int]] = ()

    @classmethod
    def of(cls, data: ByteData, prompt_bytes: int, gaps: Sequence[tuple[int, int]]) -> Self:
        dialogue = cls(data, prompt_bytes)
        dialogue.gaps = gaps
        return dialogue
