"""The one rule for text longer than the context, shared by scoring, patching and generation.

Windows start at multiples of half the context. Each is a fresh segment, and a position belongs to the
first window that holds it.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from blt.batch import Batch, Segment
from blt.documents import Document

T = TypeVar("T")
BATCH_BYTES = 8192


def window_start(position: int, context: int) -> int:
    half = context // 2
    return max(position // half - 1, 0) * half


def windows(document: Document, context: int, with_eos: bool = False) -> Iterator[Segment]:
    """Segments in which each byte after the prompt is a scored target exactly once, and on request EOS."""
    if document.labels:
        yield Segment.labelled(document)
        return
    position, size = document.prompt_bytes, len(document.data) + with_eos
    while position < size:
        start = window_start(position, context)
        stop = min(start + context, size)
        yield Segment.of(document.data, start, stop, position, document.gaps)
        position = stop


def grouped(items: Iterable[T], positions: int, size_of: Callable[[Any], int] = len) -> Iterator[list[T]]:
    """Groups of at most `positions`, but of at least one item."""
    group: list[T] = []
    total = 0
    for item in items:
        size = size_of(item)
        if group and total + size > positions:
            yield group
            group, total = [], 0
        group.append(item)
        total += size
    if group:
        yield group


def window_batches(documents: Iterable[Document], context: int, positions: int) -> Iterator[Batch]:
    segments = (segment for document in documents for segment in windows(document, context))
    return map(Batch.pack, grouped(segments, positions))
