"""Builds the byte store shard by shard. Finished shards are reused, so an interrupted build carries on."""

import logging
import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from pathlib import Path

from filelock import FileLock

from blt.data.config import Source, reading_options
from blt.data.discovery import file_identity, find_files
from blt.data.hub import HubStream, hub_version
from blt.data.readers import read_file
from blt.data.shard import FORMAT_VERSION, ShardOptions, ShardWriter
from blt.data.store import ByteStore
from blt.distributed.ranks import progress
from blt.errors import BLTError, require
from blt.files import atomic_folder, digest, read_json
from blt.identity import stable

log = logging.getLogger(__name__)

SHARD_BYTES = 256 * 2**20
_ENOUGH_TO_VALIDATE = 4096


@dataclass(frozen=True)
class Corpus:
    train: ByteStore
    valid: ByteStore
    weight: float = 1.0


@dataclass(frozen=True)
class StoreBuilder:
    cache_dir: Path
    context: int | None = None  # The length that prompt and response pairs must fit in.
    workers: int = 1

    def corpus(self, source: Source) -> Corpus:
        """The source's training and validation stores, built if need be."""
        if source.valid_path or source.hub_valid_split:
            _refuse_shared_files(source)
            train, valid = self.whole(source), self.validation(source)
            require(train.digest != valid.digest, "The validation data is the same as the training data.")
            return Corpus(train, valid, source.weight)
        shards = self._shards(source, source.valid_fraction)
        train, valid = ByteStore.open(shards, "train"), ByteStore.open(shards, "valid")
        expected = source.valid_fraction * (len(train) + len(valid))
        if len(valid) < min(expected / 10, _ENOUGH_TO_VALIDATE) or len(train) < len(valid) / 2:
            log.info("Too few documents to hold out by content: holding out the end of the data instead.")
            everything = self.whole(source) if len(valid) else train
            train, valid = everything.split_off_tail(source.valid_fraction)
            require(
                len(train) and any(valid.documents()),
                f"{source.label} is too small to hold out a part for validation. Add data, or data.valid_path.",
            )
        return Corpus(train, valid, source.weight)

    def validation(self, source: Source) -> ByteStore:
        if source.valid_path:
            return self.whole(replace(source, path=source.valid_path, hub=None, max_bytes=None))
        if source.hub_valid_split:
            return self.whole(replace(source, hub_split=source.hub_valid_split))
        return self.corpus(source).valid

    def whole(self, source: Source) -> ByteStore:
        """All of the source, with nothing held out."""
        return ByteStore.open(self._shards(source, held_out=0.0), "train")

    def _shards(self, source: Source, held_out: float) -> list[Path]:
        options = ShardOptions(reading_options(source), held_out, self.context if source.has_pairs else None)
        shards = self._hub_shards(options) if source.hub else self._file_shards(source, options)
        manifests = [read_json(shard / "manifest.json") for shard in shards]
        for key, what in (("empty", "empty records"), ("too_long", "pairs longer than the context")):
            if skipped := sum(manifest[key] for manifest in manifests):
                log.warning(f"{source.label}: skipped {skipped:,} {what}.")
        require(
            any(manifest[split]["bytes"] for manifest in manifests for split in ("train", "valid")),
            f"{source.label} is empty: it holds no text.",
        )
        return shards

    def _folder(self, options: ShardOptions, *identity: object) -> Path:
        return self.cache_dir.absolute() / "bytes" / digest(FORMAT_VERSION, stable(options), identity)

    def _file_shards(self, source: Source, options: ShardOptions) -> list[Path]:
        groups: list[list[tuple[str, int, int, int]]] = []
        size = SHARD_BYTES
        for file in find_files(source.path):
            if size >= SHARD_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(identity := file_identity(file))
            size += identity[1]
        shards = {self._folder(options, group): group for group in groups}
        missing = [(folder, group) for folder, group in shards.items() if not folder.exists()]
        build, workers = partial(_build_from_files, options), min(self.workers, len(missing))
        with ProcessPoolExecutor(max(workers, 1), multiprocessing.get_context("spawn")) as pool:
            builds = pool.map(build, missing) if workers > 1 else map(build, missing)
            for _ in progress(builds, f"Storing {source.label}", "shard", len(missing)):
                pass
        return list(shards)

    def _hub_shards(self, options: ShardOptions) -> list[Path]:
        source = options.source
        version, limit = hub_version(source), source.max_bytes or 2**63
        if isinstance(version, str):
            log.info(f"{source.hub} is at commit {version}.")
        # The commit is in the key, so how it was named must not be.
        options = replace(options, source=replace(source, hub_revision=None))
        shards, stored, state, stream = [], 0, None, None
        for index in progress(count(), f"Streaming {source.hub}", "shard"):
            shards.append(folder := self._folder(options, version, index))
            with _writing(folder, options) as writer:
                if writer is None:
                    stream = None  # Another job has moved on from where this stream stands.
                else:
                    if stream is None:
                        stream = HubStream(source, source.hub_split, version, state)
                        records = stream.records()
                    for record in records:
                        writer.add(record, stream.name)
                        if writer.size >= min(SHARD_BYTES, limit - stored):
                            break
                    more = SHARD_BYTES <= writer.size < limit - stored
                    writer.finish(continues_from=stream.state() if more else None)
            manifest = read_json(folder / "manifest.json")
            stored += manifest["train"]["bytes"] + manifest["valid"]["bytes"]
            if (state := manifest["continues_from"]) is None:
                break
        return shards


def _refuse_shared_files(source: Source) -> None:
    if source.path and source.valid_path:
        train, valid = (
            {file.resolve() for file in find_files(path)} for path in (source.path, source.valid_path)
        )
        if shared := train & valid:
            raise BLTError(
                f"{min(shared)} is in both data.path and data.valid_path, so the validation data is the same "
                "as some training data. Move it, or narrow data.path with a glob."
            )


@contextmanager
def _writing(folder: Path, options: ShardOptions) -> Iterator[ShardWriter | None]:
    """A writer for the shard, or None if it exists or another job builds it while this one waits."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if folder.exists():
            yield None
        else:
            with atomic_folder(folder) as draft, ShardWriter(draft, options) as writer:
                yield writer


def _build_from_files(options: ShardOptions, job: tuple[Path, list[tuple[str, int, int, int]]]) -> None:
    folder, files = job
    with _writing(folder, options) as writer:
        if writer is None:
            return
        for identity in files:
            name = identity[0]
            for record in read_file(Path(name), options.source):
                writer.add(record, name)
            require(file_identity(Path(name)) == identity, f"{name} changed while it was being read.")
        writer.finish()
