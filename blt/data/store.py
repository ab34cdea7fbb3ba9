"""Reads the byte store: memory-mapped shards with a checksum for each block, seen as one run of positions."""

import mmap
import zlib
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from blt.batch import Segment
from blt.documents import Dialogue, Document, Label, Labelled
from blt.errors import BLTError
from blt.io.files import digest

BLOCK = 2**14
T = TypeVar("T")
_DOCUMENTS_AT_ONCE = 512
_LABELLED_PIECE = 64  # Of a sample. Such files are often sorted by label.
# A document, and the positions of it that a range covers.
_Part = tuple[Document, int, int]


class Damage(Exception):
    """A stored file is not as it was written. The argument is its path."""


def sums_file(file: Path) -> Path:
    return file.with_name(f"{file.name}.crc")


def sums_size(size: int) -> int:
    return 4 * -(-size // BLOCK)


def _sums_of(file: Path) -> bytes:
    with file.open("rb", buffering=2**20) as stream:
        return np.fromiter(map(zlib.crc32, iter(partial(stream.read, BLOCK), b"")), "<u4").tobytes()


def write_sums(file: Path) -> None:
    sums_file(file).write_bytes(_sums_of(file))


def matches_sums(file: Path) -> bool:
    return sums_file(file).read_bytes() == _sums_of(file)


# A map holds a file descriptor, and a store may have more files than a process may have of those.
@lru_cache(maxsize=512)
def mapped(file: Path, dtype: str) -> np.ndarray:
    with file.open("rb") as stream:
        return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), dtype=dtype)


def check_range(file: Path, start: int, stop: int) -> None:
    """Raises Damage unless the blocks that hold these bytes match their checksums."""
    data, sums = mapped(file, "u1"), mapped(sums_file(file), "<u4")
    for block in range(max(start, 0) // BLOCK, -(-min(stop, len(data)) // BLOCK)):
        if zlib.crc32(data.data[block * BLOCK : (block + 1) * BLOCK]) != sums[block]:
            raise Damage(file)


@dataclass(frozen=True)
class Shard:
    """Positions `start` to `stop` of one split in a shard's folder."""

    stem: Path
    documents: int
    bytes: int
    content: str  # The digest of the whole split.
    start: int
    stop: int
    has_pairs: bool
    has_sums: bool
    repair: Callable[[], None] = field(compare=False, repr=False)
    gaps: int | None = None  # None unless it holds conversations.
    labels: int | None = None  # Likewise.
    label_names: tuple[str, ...] = ()  # Of both splits.
    label_unit: str = ""

    @classmethod
    def open(cls, stem: Path, manifest: dict[str, Any], has_pairs: bool, repair: Callable[[], None]) -> Self:
        documents, size, content = (manifest[stem.name][key] for key in ("documents", "bytes", "digest"))
        return cls(
            stem,
            documents,
            size,
            content,
            0,
            size + documents,
            has_pairs,
            manifest["format_version"] > 1,
            repair,
            manifest[stem.name].get("gaps"),
            manifest[stem.name].get("labels"),
            tuple(manifest.get("label_names", ())),
            manifest.get("label_unit", ""),
        )

    def __len__(self) -> int:
        return self.stop - self.start

    @property
    def digest(self) -> str:
        is_whole = len(self) == self.bytes + self.documents
        return self.content if is_whole else digest(self.content, self.start, self.stop)

    @property
    def keeps_whole(self) -> bool:
        return self.has_pairs or self.labels is not None

    @property
    def files(self) -> dict[Path, int]:
        """With their sizes, and without their checksums."""
        sizes = {".bytes": self.bytes, ".starts": 8 * (self.documents + 1)}
        sizes |= {".prompts": 8 * self.documents} if self.has_pairs else {}
        sizes |= {".gaps": 16 * self.gaps} if self.gaps else {}
        sizes |= {".labels": 24 * self.labels} if self.labels else {}
        return {self.stem.with_suffix(suffix): size for suffix, size in sizes.items()}

    def has_its_sizes(self) -> bool:
        sums = {sums_file(file): sums_size(size) for file, size in self.files.items() if self.has_sums}
        return all(
            file.exists() and file.stat().st_size == size for file, size in (self.files | sums).items()
        )

    @property
    def starts(self) -> np.ndarray:
        """Of the whole split, which costs reading them all."""
        return self._repairing(lambda: self._numbers(".starts", 0, self.documents + 1))

    def first_bytes(self, size: float) -> Self:
        """As few whole documents as have that many bytes."""
        starts = self.starts
        count = bisect_left(range(self.documents), size, key=lambda index: starts[index] - index)
        return replace(self, stop=int(starts[count]))

    def documents_within(self, start: int, stop: int) -> Iterator[_Part]:
        start, stop = self.start + start, min(self.start + stop, self.stop)
        while start < stop:
            parts = self._repairing(partial(self._parts, start, stop))
            yield from parts
            start += sum(last - first for _, first, last in parts)

    def _parts(self, start: int, stop: int) -> list[_Part]:
        # Damage that misleads the search lies next to where it ends, which is checked.
        found = mapped(self.stem.with_suffix(".starts"), "<i8").searchsorted(start, side="right")
        index = min(max(int(found) - 1, 0), self.documents - 1)
        starts = self._numbers(".starts", index, index + _DOCUMENTS_AT_ONCE + 1)
        edges = starts[: starts.searchsorted(stop) + 1].tolist()
        count, file = len(edges) - 1, self.stem.with_suffix(".bytes")
        prompts = self._numbers(".prompts", index, index + count).tolist() if self.has_pairs else [0] * count
        if self.has_sums:
            first, last = (edges[0], edges[-1]) if self.keeps_whole else (start, min(stop, edges[-1]))
            check_range(file, first - index - 1, last - index)
        data = mapped(file, "u1")
        return [
            (
                self._document(data[first - number : last - number - 1], prompt, first),
                max(start - first, 0),
                min(stop, last) - first,
            )
            for number, first, last, prompt in zip(
                range(index, index + count), edges, edges[1:], prompts, strict=False
            )
        ]

    def _document(self, data: np.ndarray, prompt_bytes: int, position: int) -> Document:
        if self.labels:
            return Labelled.of(data, self._labels(position, position + len(data) + 1))
        if not self.gaps:
            return Document(data, prompt_bytes)
        first, last = mapped(self.stem.with_suffix(".gaps"), "<i8").searchsorted(
            [position, position + len(data) + 1]
        )
        self._numbers(".gaps", max(first - 1, 0), last + 1)  # Checks what could have misled the search.
        edges = (self._numbers(".gaps", first, last) - position).tolist()
        return Dialogue.of(data, prompt_bytes, list(zip(edges[::2], edges[1::2], strict=True)))

    def _labels(self, start: int, stop: int) -> list[Label]:
        first, last = (
            mapped(self.stem.with_suffix(".labels"), "<i8")[::3].searchsorted([start, stop]).tolist()
        )
        # Checks what could have misled the search.
        self._numbers(".labels", 3 * max(first - 1, 0), 3 * last + 3)
        numbers = self._numbers(".labels", 3 * first, 3 * last).reshape(-1, 3).tolist()
        return [Label(a - start, b - start, self.label_names[name]) for a, b, name in numbers]

    def _numbers(self, suffix: str, start: int, stop: int) -> np.ndarray:
        file = self.stem.with_suffix(suffix)
        if self.has_sums:
            check_range(file, 8 * start, 8 * stop)
        return mapped(file, "<i8")[start:stop]

    def _repairing(self, read: Callable[[], T]) -> T:
        try:
            return read()
        except Damage:
            self.repair()
            mapped.cache_clear()
        try:
            return read()
        except Damage as damage:
            raise BLTError(f"{damage} is damaged again after it was rebuilt. Check the disk.") from None


@dataclass(frozen=True)
class ByteStore:
    """Positions `start` to `stop` of some shards. A document of n bytes takes n + 1 positions."""

    shards: tuple[Shard, ...]
    start: int
    stop: int

    @classmethod
    def of(cls, shards: Sequence[Shard]) -> Self:
        return cls(tuple(shard for shard in shards if len(shard)), 0, sum(map(len, shards)))

    def __add__(self, other: Self) -> Self:
        return self.of([*self.trimmed_shards(), *other.trimmed_shards()])

    def trimmed_shards(self) -> list[Shard]:
        """Without what lies outside the store."""
        return [
            replace(
                shard,
                start=shard.start + max(self.start - offset, 0),
                stop=min(shard.start + self.stop - offset, shard.stop),
            )
            for shard, offset in zip(self.shards, self._offsets, strict=False)
            if offset < self.stop and self.start < offset + len(shard)
        ]

    def __len__(self) -> int:
        return self.stop - self.start

    @cached_property
    def digest(self) -> str:
        """Of the content, so it survives copying or touching the source files."""
        return digest([shard.digest for shard in self.shards], self.start, self.stop)

    @cached_property
    def has_pairs(self) -> bool:
        return any(shard.has_pairs for shard in self.shards)

    @cached_property
    def keeps_whole(self) -> bool:
        """Whether each document must lie in one row."""
        return any(shard.keeps_whole for shard in self.shards)

    @cached_property
    def label_names(self) -> list[str]:
        return sorted({name for shard in self.shards for name in shard.label_names})

    @property
    def label_units(self) -> set[str]:
        return {shard.label_unit for shard in self.shards} - {""}

    @property
    def is_chat(self) -> bool:
        return any(shard.gaps is not None for shard in self.shards)

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(map(len, self.shards))]

    def _documents_within(self, start: int, stop: int) -> Iterator[_Part]:
        start, stop = self.start + start, min(self.start + stop, self.stop)
        for index in range(bisect_right(self._offsets, start) - 1, len(self.shards)):
            if (offset := self._offsets[index]) >= stop:
                break
            yield from self.shards[index].documents_within(max(start - offset, 0), stop - offset)

    def segments(self, start: int, stop: int) -> list[Segment]:
        return [
            Segment.labelled(document)
            if document.labels
            else Segment.of(document.data, first, last, document.prompt_bytes, document.gaps)
            for document, first, last in self._documents_within(start, stop)
        ]

    def documents(self, start: int = 0, stop: int | None = None) -> Iterator[Document]:
        """Cut to the bytes that are targets from `start` to `stop`. Those that stay whole count where they begin."""
        return (document for _, document in self.placed_documents(start, len(self) if stop is None else stop))

    def placed_documents(self, start: int, stop: int) -> Iterator[tuple[int, Document]]:
        """Each after the position whose target is its first byte."""
        for document, first, last in self._documents_within(start, stop):
            if self.keeps_whole:
                if first == 0:
                    yield start, document
            elif len(data := document.data[first:last]):
                yield start, Document(data)
            start += last - first

    def sample(self, size: int | None, piece: int) -> Iterator[Document]:
        """About `size` bytes, in evenly spaced pieces. Everything, if there is no more than that."""
        for start, stop in self.sample_spans(size, piece):
            yield from self.documents(start, stop)

    def sample_spans(self, size: int | None, piece: int) -> list[tuple[int, int]]:
        if size is None or len(self) <= size:
            return [(0, len(self))]
        piece = min(piece, _LABELLED_PIECE) if self.label_names else piece
        pieces = max(size // piece, 1)
        return [(start := index * len(self) // pieces, start + min(piece, size)) for index in range(pieces)]

    def document_starts(self) -> np.ndarray:
        """Where each document starts, then the store's length. Its size grows with the store."""
        starts, offset = [], 0
        for shard in self.trimmed_shards():
            own = shard.starts - shard.start
            starts.append(own[(own >= 0) & (own < len(shard))] + offset)
            offset += len(shard)
        return np.concatenate([*starts, [len(self)]])

    def document_around(self, position: int) -> range:
        """Its positions, which may reach beyond the store's."""
        document, into, _ = next(self._documents_within(position, position + 1))
        return range(position - into, position - into + len(document.data) + 1)

    def part(self, start: int, stop: int) -> Self:
        return replace(self, start=self.start + start, stop=min(self.start + stop, self.stop))

    def split_at(self, position: int) -> tuple[Self, Self]:
        cut = self.start + min(max(position, 0), len(self))
        return replace(self, stop=cut), replace(self, start=cut)


@dataclass(frozen=True)
class Copies:
    share: float
    kept: list[tuple[int, int]] | None = None  # The positions to score. None for all.

    def left_of(self, valid: ByteStore) -> ByteStore:
        if self.kept is None:
            return valid
        return ByteStore.of([shard for span in self.kept for shard in valid.part(*span).trimmed_shards()])
