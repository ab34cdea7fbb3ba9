"""Reads the byte store: memory-mapped shards, seen as one run of positions."""

import mmap
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Self

import numpy as np

from blt.batch import Document, Segment
from blt.data.shard import FORMAT_VERSION
from blt.errors import require
from blt.files import check_version, digest, read_json


# A map holds a file descriptor, and a store may have more shards than a process may have of those.
@lru_cache(maxsize=512)
def _mapped(path: Path, dtype: str) -> np.ndarray:
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype=dtype)


@dataclass(frozen=True)
class Shard:
    stem: Path
    documents: int
    bytes: int
    digest: str
    has_pairs: bool

    @classmethod
    def open(cls, folder: Path, split: str) -> Self:
        manifest = read_json(folder / "manifest.json")
        check_version(manifest, FORMAT_VERSION, folder)
        stem = folder / split
        shard = cls(stem, **manifest[split], has_pairs=stem.with_suffix(".prompts").exists())
        for suffix, size in ((".bytes", shard.bytes), (".starts", 8 * (shard.documents + 1))):
            file = stem.with_suffix(suffix)
            require(
                file.exists() and file.stat().st_size == size,
                f"The store in {folder} is damaged. Delete that folder, and it will be built again.",
            )
        return shard

    @property
    def starts(self) -> np.ndarray:
        return _mapped(self.stem.with_suffix(".starts"), "<i8")

    def documents_within(self, start: int, stop: int) -> Iterator[tuple[Document, int, int]]:
        """The documents that positions `start` to `stop` touch, each with the positions of it they cover."""
        starts, data = self.starts, _mapped(self.stem.with_suffix(".bytes"), "u1")
        prompts = _mapped(self.stem.with_suffix(".prompts"), "<i8") if self.has_pairs else None
        index = int(starts.searchsorted(start, side="right")) - 1
        while index < self.documents and (first := int(starts[index])) < stop:
            last = int(starts[index + 1])
            document = Document(
                data[first - index : last - index - 1], 0 if prompts is None else int(prompts[index])
            )
            yield document, max(start - first, 0), min(stop, last) - first
            index += 1


@dataclass(frozen=True)
class ByteStore:
    """Positions `start` to `stop` of some shards. A document of n bytes takes n + 1 positions."""

    shards: tuple[Shard, ...]
    start: int
    stop: int

    @classmethod
    def open(cls, folders: Sequence[Path], split: str) -> Self:
        shards = tuple(shard for folder in folders if (shard := Shard.open(folder, split)).documents)
        return cls(shards, 0, sum(shard.bytes + shard.documents for shard in shards))

    def __len__(self) -> int:
        return self.stop - self.start

    @cached_property
    def digest(self) -> str:
        """Of the content, so it survives copying or touching the source files."""
        return digest([shard.digest for shard in self.shards], self.start, self.stop)

    @property
    def has_pairs(self) -> bool:
        return any(shard.has_pairs for shard in self.shards)

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *accumulate(shard.bytes + shard.documents for shard in self.shards)]

    def _documents_within(self, start: int, stop: int) -> Iterator[tuple[Document, int, int]]:
        start, stop = self.start + start, min(self.start + stop, self.stop)
        for index in range(bisect_right(self._offsets, start) - 1, len(self.shards)):
            if (offset := self._offsets[index]) >= stop:
                break
            yield from self.shards[index].documents_within(max(start - offset, 0), stop - offset)

    def segments(self, start: int, stop: int) -> list[Segment]:
        return [
            Segment.of(document.data, first, last, document.prompt_bytes)
            for document, first, last in self._documents_within(start, stop)
        ]

    def documents(self, start: int = 0, stop: int | None = None) -> Iterator[Document]:
        """Cut to the bytes that are targets from `start` to `stop`. Pairs stay whole, where they begin."""
        for document, first, last in self._documents_within(start, len(self) if stop is None else stop):
            if self.has_pairs:
                if first == 0:
                    yield document
            elif len(data := document.data[first:last]):
                yield Document(data)

    def sample(self, size: int | None, piece: int) -> Iterator[Document]:
        """About `size` bytes, in evenly spaced pieces. Everything, if there is no more than that."""
        if size is None or len(self) <= size:
            yield from self.documents()
            return
        pieces = max(size // piece, 1)
        for index in range(pieces):
            start = index * len(self) // pieces
            yield from self.documents(start, start + min(piece, size))

    def document_starts(self) -> np.ndarray:
        """Where each document starts, then the store's length. Its size grows with the store."""
        pairs = zip(self.shards, self._offsets, strict=False)
        starts = np.concatenate([shard.starts[:-1] + offset for shard, offset in pairs]) - self.start
        return np.append(starts[(starts >= 0) & (starts < len(self))], len(self))

    def split_off_tail(self, fraction: float) -> tuple[Self, Self]:
        cut = int(len(self) * (1 - fraction))
        _, into_document, _ = next(self._documents_within(cut, cut + 1))
        if self.has_pairs or into_document < min(len(self) * fraction, cut):
            cut -= into_document
        return replace(self, stop=self.start + cut), replace(self, start=self.start + cut)
