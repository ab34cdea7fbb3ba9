"""The one rule for text longer than the context, shared by scoring, patching and generation.

Windows start at multiples of half the context. Each is a fresh segment, and a position belongs to the
first window that holds it.
"""

from collections.abc import Iterable, Iterator

from blt.batch import Batch, Document, Segment

BATCH_BYTES = 8192


def window_start(position: int, context: int) -> int:
    half = context // 2
    return max(position // half - 1, 0) * half


def windows(document: Document, context: int, with_eos: bool = False) -> Iterator[Segment]:
    """Segments in which each byte after the prompt is a scored target exactly once, and on request EOS."""
    position, size = document.prompt_bytes, len(document.data) + with_eos
    while position < size:
        start = window_start(position, context)
        stop = min(start + context, size)
        yield Segment.of(document.data, start, stop, scored_from=position)
        position = stop


def grouped(segments: Iterable[Segment], positions: int) -> Iterator[list[Segment]]:
    """Groups of at most `positions`, but of at least one segment."""
    group: list[Segment] = []
    size = 0
    for segment in segments:
        if group and size + len(segment) > positions:
            yield group
            group, size = [], 0
        group.append(segment)
        size += len(segment)
    if group:
        yield group


def window_batches(documents: Iterable[Document], context: int, positions: int) -> Iterator[Batch]:
    segments = (segment for document in documents for segment in windows(document, context))
    return map(Batch.pack, grouped(segments, positions))
