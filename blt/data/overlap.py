"""How much of the held-out text also stands in the training data.

A sample of the held-out text is hashed at every offset, and the training data in one pass at every 16th. So any
shared run of 47 bytes is found, wherever it lies. A passage counts as copied if three quarters of it are in such runs.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from blt.batch import Document
from blt.data.building import Corpus
from blt.data.store import Shard
from blt.data.workers import in_parallel
from blt.distributed.ranks import progress
from blt.errors import BLTError
from blt.files import digest, read_json, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
ORDINARY = 0.125  # Prose repeats next to nothing, and source code about half of this.
# A run does not read more than this of stores that it has not built itself.
MOST_AT_START = 2**31

_SAMPLE_BYTES, _SAMPLE_PIECE, _PASSAGE = 2**17, 2**11, 256
_WINDOW, _STRIDE = 32, 16
_SHORT = _PASSAGE  # The windows of the pass miss much of a shorter document, so it is compared whole too.
_FORMULA = 3  # A window that the sample itself has this often is a template or padding, and proves nothing.
_CHUNK = 2**18
_FILTER_BITS = 22
_FACTORS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], dtype=np.uint64)


def with_overlaps(
    corpora: Mapping[str, Corpus], cache_dir: Path, workers: int | None = None
) -> dict[str, Corpus]:
    """Measures, unless an earlier run has, and warns. With `workers`, it does so whatever the size."""
    stores = [(corpus.train.digest, corpus.valid.digest) for corpus in corpora.values()]
    file = cache_dir / "overlap" / f"{digest(FORMAT_VERSION, stores)}.json"
    try:
        shares = read_json(file)["shares"]
    except BLTError:
        if (
            not workers
            and sum(len(each.train) for each in corpora.values() if not each.is_new) > MOST_AT_START
        ):
            log.warning(
                "Warning: nothing has checked that the held-out text is not also trained on, since that takes a pass "
                "over the data. `blt prepare` with the same keys does it, once."
            )
            return dict(corpora)
        shares = _measure(list(corpora.values()), workers or 1)
        with suppress(OSError):  # The cache may be read-only.
            write_json(file, {"format_version": FORMAT_VERSION, "shares": shares})
    for name, share in zip(corpora, shares, strict=True):
        holders = [
            other for other, each in zip(corpora, share["by_source"], strict=True) if each >= share["all"] / 4
        ]
        report_overlap(share["all"], *((name, holders) if len(corpora) > 1 else ()))
    return {
        name: replace(corpus, overlap=share["all"])
        for (name, corpus), share in zip(corpora.items(), shares, strict=True)
    }


def report_overlap(share: float, name: str | None = None, holders: Sequence[str] = ()) -> None:
    fact = f"{share:.1%} of the held-out text{f' of {name}' * bool(name)} is also in the training data"
    if share > ORDINARY:
        where = f" (in {', '.join(holders)})" if holders else ""
        log.warning(
            f"Warning: {fact}{where}, so its score is too good. Remove the copies, or validate on other text."
        )
    else:
        log.info(f"{fact}.")


def _measure(corpora: list[Corpus], workers: int) -> list[dict[str, Any]]:
    probe = _Probe([list(corpus.valid.sample(_SAMPLE_BYTES, _SAMPLE_PIECE)) for corpus in corpora])
    shards = [
        (index, shard) for index, corpus in enumerate(corpora) for shard in corpus.train.trimmed_shards()
    ]
    found = np.zeros((len(corpora), probe.size), bool)
    results = in_parallel(probe.search, [shard for _, shard in shards], workers)
    for (index, _), hits in zip(
        shards, progress(results, "Checking held-out text", "shard", len(shards)), strict=True
    ):
        found[index] |= hits
    by_source = zip(*map(probe.copied_shares, found), strict=True)
    return [
        {"all": share, "by_source": each}
        for share, each in zip(probe.copied_shares(np.asarray(found.any(0))), by_source, strict=True)
    ]


def _plain(data: bytes) -> np.ndarray:
    """The same whatever its line ends, wrapping and ASCII case."""
    return np.asarray(np.frombuffer(data.replace(b"\r", b"").replace(b"\n", b" "), np.uint8) | 32)


def _window_hashes(text: np.ndarray) -> np.ndarray:
    """Of the windows that start at multiples of the stride."""
    words = text[: len(text) // _STRIDE * _STRIDE].view(np.uint64)
    halves = words[::2] * _FACTORS[0] + words[1::2] * _FACTORS[1]
    halves ^= halves >> 29
    hashes: np.ndarray = halves[:-1] * _FACTORS[2] + halves[1:]
    return hashes


def _slots(hashes: np.ndarray) -> np.ndarray:
    return np.asarray(hashes >> (64 - _FILTER_BITS)).view(np.int64)


class _Probe:
    """The samples of all sources, end to end. What is found is a flag for each window, and each short document."""

    def __init__(self, samples: list[list[Document]]) -> None:
        self.samples = samples
        documents = [bytes(document.data) for sample in samples for document in sample]
        text = _plain(b"".join(documents))
        self.length, hashes = len(text), np.zeros(max(len(text) - _WINDOW + 1, 0), np.uint64)
        for offset in range(_STRIDE):
            hashes[offset::_STRIDE] = _window_hashes(text[offset:].copy())
        self.hashes, self.window_at, self.counts = np.unique(hashes, return_inverse=True, return_counts=True)
        self.filter = np.zeros(2**_FILTER_BITS, bool)
        self.filter[_slots(self.hashes)] = True
        short = dict.fromkeys(each.strip() for each in documents if len(each) < _SHORT)
        self.short = {each: index for index, each in enumerate(short, len(self.hashes))}
        self.size = len(self.hashes) + len(self.short)

    def search(self, shard: Shard) -> np.ndarray:
        found = np.zeros(self.size, bool)
        for data, edges in _chunks(shard):
            hashes = _window_hashes(_plain(data))
            likely = np.sort(hashes[self.filter.take(_slots(hashes))])
            places = self.hashes.searchsorted(likely).clip(max=len(self.hashes) - 1)
            found[places[self.hashes[places] == likely]] = True
            if self.short:
                short = np.flatnonzero(np.diff(edges) < _SHORT + 2)
                spans = zip(edges[short].tolist(), edges[short + 1].tolist(), strict=True)
                found[
                    [self.short[each] for each in self.short.keys() & {data[a:b].strip() for a, b in spans}]
                ] = True
        return found

    def copied_shares(self, found: np.ndarray) -> list[float]:
        """For each source, by bytes. Those of a prompt help to tell a copy, and do not count."""
        covered, formula = self._covered(found), self._covered(self.counts >= _FORMULA)
        shares, start = [], 0
        for sample in self.samples:
            copied = total = 0
            for document in sample:
                data = bytes(document.data)
                size, scored = len(data) - data.count(b"\r"), len(data) - document.prompt_bytes
                count = 1 if document.prompt_bytes else max(size // _PASSAGE, 1)
                if len(data) < _SHORT and found[self.short[data.strip()]]:
                    copied += scored
                else:
                    edges = [start + size * index // count for index in range(count + 1)]
                    copied += (
                        scored
                        * sum(_is_copy(covered[a:b], formula[a:b]) for a, b in pairwise(edges))
                        // count
                    )
                start, total = start + size, total + scored
            shares.append(copied / max(total, 1))
        return shares

    def _covered(self, flags: np.ndarray) -> np.ndarray:
        """For each byte, whether a flagged window holds it."""
        starts = np.zeros(self.length + _WINDOW, np.int64)
        starts[_WINDOW : _WINDOW + len(self.window_at)] = flags[self.window_at]
        sums = starts.cumsum()
        return np.asarray(sums[_WINDOW:] > sums[:-_WINDOW])


def _is_copy(covered: np.ndarray, formula: np.ndarray) -> bool:
    telling = covered if formula.all() else covered[~formula]
    return bool(4 * np.count_nonzero(telling) > 3 * len(telling))


def _chunks(shard: Shard) -> Iterator[tuple[bytes, np.ndarray]]:
    """Its bytes, each chunk with the offsets at which documents begin and end in it. Mapped, they would fill memory."""
    starts = shard.starts
    with shard.stem.with_suffix(".bytes").open("rb") as file:
        for start in range(shard.start, shard.stop, _CHUNK):
            stop = min(start + _CHUNK, shard.stop)
            first, last = (int(starts.searchsorted(each, "right")) - 1 for each in (start, stop))
            file.seek(start - first)
            data = file.read(stop - last - (start - first))
            edges = starts[first : last + 1] - np.arange(first, last + 1) - (start - first)
            yield data, edges[edges >= 0]
