"""Finds the held-out text that also stands in the training data, so that it is left out of the score.

The held-out text is hashed at every offset, and the training data in one pass at every 16th. So any shared run of
47 bytes is found, wherever it lies. A passage counts as copied if three quarters of it are in such runs.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from itertools import pairwise
from operator import add
from pathlib import Path
from typing import Any

import numpy as np

from blt.data.build import Corpus
from blt.data.config import DataConfig
from blt.data.store import ByteStore, Copies, Shard
from blt.data.workers import in_parallel
from blt.distributed.ranks import progress
from blt.documents import Document
from blt.errors import BLTError, require
from blt.io.files import digest, read_json, write_record

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
_MOST_COPIED = 0.9

_CHECKED_BYTES, _PIECE, _PASSAGE = 2**23, 2**15, 256
_WINDOW, _STRIDE = 32, 16
_SHORT = _PASSAGE  # The windows of the pass miss much of a shorter document, so it is compared whole too.
# A window that the held-out text and a little of the other have this often is a template or padding, and proves nothing.
_FORMULA, _TRAINING_SAMPLE = 4, 2**16
_CHUNK = 2**18
_FACTORS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB], dtype=np.uint64)


def without_copies(
    corpora: Mapping[str, Corpus], data: DataConfig, cache_dir: Path, workers: int = 1
) -> dict[str, Corpus]:
    """With what training holds of each one's held-out text, which is then left out of its score."""
    found = _found([*corpora.values()], cache_dir, workers)
    checked, sources = {}, data.named_sources()
    for (name, corpus), own in zip(corpora.items(), found, strict=True):
        share, fact = own["share"], f"{own['share']:.1%} of the held-out text is also in the training data"
        if len(corpora) > 1:
            holders = [
                other for other, each in zip(corpora, own["by_source"], strict=True) if each > share / 4
            ]
            fact = fact.replace("text", f"text of {name}") + f" (in {', '.join(holders)})" * bool(holders)
        # A run of an earlier release goes on comparing its scores with those that it has.
        is_left_out = share and not sources[name].score_copies and corpus.pin.version >= 3
        require(
            not is_left_out or share <= _MOST_COPIED,
            f"{fact}, which leaves too little to score.\nRemove the copies, or name other text with "
            "data.valid_path. If the data is meant to repeat, set data.score_copies=true.",
        )
        log.info(
            f"{fact}{', and is left out of the score' if is_left_out else ', and is scored too' * bool(share)}."
        )
        checked[name] = replace(corpus, copies=Copies(share, own["kept"] if is_left_out else None))
    return checked


def share_in(text: ByteStore, trained: list[ByteStore], cache_dir: Path) -> float:
    return float(_found([Corpus(reduce(add, trained), text)], cache_dir, 1)[0]["share"])


def _found(corpora: list[Corpus], cache_dir: Path, workers: int) -> list[dict[str, Any]]:
    """Takes a pass over the training data, unless an earlier command has."""
    stores = [(corpus.train.digest, corpus.valid.digest) for corpus in corpora]
    file = cache_dir / "overlap" / f"{digest(FORMAT_VERSION, stores)}.json"
    with suppress(BLTError, KeyError):
        return list(read_json(file)["sources"])
    found = _find(corpora, workers)
    with suppress(OSError):  # The cache may be read-only.
        write_record(file, {"format_version": FORMAT_VERSION, "sources": found})
    return found


def _find(corpora: list[Corpus], workers: int) -> list[dict[str, Any]]:
    check_causal = _Probe(corpora)
    shards = [
        (index, shard) for index, corpus in enumerate(corpora) for shard in corpus.train.trimmed_shards()
    ]
    found = np.zeros((len(corpora), check_causal.size), bool)
    results = in_parallel(check_causal.search, [shard for _, shard in shards], workers)
    for (index, _), hits in zip(
        shards, progress(results, "Checking held-out text", "shard", len(shards)), strict=True
    ):
        found[index] |= hits
    by_source = [check_causal.copies(each) for each in found]
    overall = check_causal.copies(np.asarray(found.any(0))) if len(corpora) > 1 else by_source[0]
    return [
        {"share": own.share, "kept": own.kept, "by_source": [each[index].share for each in by_source]}
        for index, own in enumerate(overall)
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


def _all_hashes(text: np.ndarray) -> np.ndarray:
    hashes = np.zeros(max(len(text) - _WINDOW + 1, 0), np.uint64)
    for offset in range(_STRIDE):
        hashes[offset::_STRIDE] = _window_hashes(text[offset:].copy())
    return hashes


def _placed_sample(store: ByteStore, size: int) -> list[tuple[int, Document]]:
    return [each for span in store.sample_spans(size, _PIECE) for each in store.placed_documents(*span)]


class _Probe:
    """The held-out text of all sources, end to end. What is found is a flag for each window, and each short document."""

    def __init__(self, corpora: list[Corpus]) -> None:
        size = max(_CHECKED_BYTES // len(corpora), 2**20)
        self.samples = [_placed_sample(corpus.valid, size) for corpus in corpora]
        documents = [bytes(document.data) for sample in self.samples for _, document in sample]
        text = _plain(b"".join(documents))
        self.length = len(text)
        self.hashes, self.window_at, self.counts = np.unique(
            _all_hashes(text), return_inverse=True, return_counts=True
        )
        self.shift = 64 - max(len(self.hashes).bit_length() + 3, 22)
        self.filter = np.zeros(2 ** (64 - self.shift), bool)
        self.filter[self._slots(self.hashes)] = True
        for corpus in corpora:
            trained = b"".join(bytes(each.data) for each in corpus.train.sample(_TRAINING_SAMPLE, 2**12))
            np.add.at(self.counts, self._places(_all_hashes(_plain(trained))), 1)
        short = dict.fromkeys(each.strip() for each in documents if len(each) < _SHORT)
        self.short = {each: index for index, each in enumerate(short, len(self.hashes))}
        self.size = len(self.hashes) + len(self.short)

    def _slots(self, hashes: np.ndarray) -> np.ndarray:
        return np.asarray(hashes >> self.shift).view(np.int64)

    def _places(self, hashes: np.ndarray) -> np.ndarray:
        """Of those that the held-out text has."""
        likely = np.sort(hashes[self.filter.take(self._slots(hashes))])
        places = self.hashes.searchsorted(likely).clip(max=len(self.hashes) - 1)
        return np.asarray(places[self.hashes[places] == likely])

    def search(self, shard: Shard) -> np.ndarray:
        found = np.zeros(self.size, bool)
        for data, edges in _chunks(shard):
            found[self._places(_window_hashes(_plain(data)))] = True
            if self.short:
                short = np.flatnonzero(np.diff(edges) < _SHORT + 2)
                spans = zip(edges[short].tolist(), edges[short + 1].tolist(), strict=True)
                found[
                    [self.short[each] for each in self.short.keys() & {data[a:b].strip() for a, b in spans}]
                ] = True
        return found

    def copies(self, found: np.ndarray) -> list[Copies]:
        """For each source, by bytes. Those of a prompt help to tell a copy, and do not count."""
        covered, formula = self._covered(found), self._covered(self.counts >= _FORMULA)
        results, start = [], 0
        for sample in self.samples:
            copied, total, kept = 0, 0, list[tuple[int, int]]()
            for position, document in sample:
                data = bytes(document.data)
                own = slice(start, start := start + len(data) - data.count(b"\r"))
                if len(data) < _SHORT and found[self.short[data.strip()]]:
                    fresh = []
                else:
                    fresh = _fresh_spans(
                        data,
                        covered[own],
                        formula[own],
                        stays_whole=bool(document.prompt_bytes or document.labels),
                    )
                scored = len(data) - document.prompt_bytes
                total, copied = total + scored, copied + max(scored - sum(b - a for a, b in fresh), 0)
                for a, b in fresh:  # With the place of EOS after a document's last byte.
                    first = kept.pop()[0] if kept and kept[-1][1] == position + a else position + a
                    kept.append((first, position + b + (b == len(data))))
            results.append(Copies(copied / max(total, 1), kept if copied else None))
        return results

    def _covered(self, flags: np.ndarray) -> np.ndarray:
        """For each byte, whether a flagged window holds it."""
        starts = np.zeros(self.length + _WINDOW, np.int32)
        starts[_WINDOW : _WINDOW + len(self.window_at)] = flags[self.window_at]
        sums = starts.cumsum(dtype=np.int32)
        return np.asarray(sums[_WINDOW:] > sums[:-_WINDOW])


def _fresh_spans(
    data: bytes, covered: np.ndarray, formula: np.ndarray, stays_whole: bool
) -> list[tuple[int, int]]:
    """The runs of a document's bytes that are no copies. `covered` and `formula` leave out carriage returns."""
    size = len(covered)
    count = 1 if stays_whole else max(size // _PASSAGE, 1)
    passages = pairwise(size * index // count for index in range(count + 1))
    copies = [(a, b) for a, b in passages if _is_copy(covered[a:b], formula[a:b])] if covered.any() else []
    if not copies:
        return [(0, len(data))]
    # A copy reaches beyond its passages for as long as the bytes are shared.
    unshared = np.concatenate([[-1], np.flatnonzero(~covered), [size]])
    starts, stops = np.array(copies).T
    starts, stops = unshared[unshared.searchsorted(starts) - 1] + 1, unshared[unshared.searchsorted(stops)]
    places = np.append(np.flatnonzero(np.frombuffer(data, np.uint8) != ord("\r")), len(data))
    spans = zip([0, *places[stops].tolist()], [*places[starts].tolist(), len(data)], strict=True)
    # The pass may miss a stride at either end of a copy.
    return [(a, b) for a, b in spans if b - a > _STRIDE]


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
