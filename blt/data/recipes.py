"""How a shard of the byte store is built from its source, and mended."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blt.config.schema import stable
from blt.data.files.discovery import FileIdentity, file_identity
from blt.data.files.formats import read_file
from blt.data.shard import FORMAT_VERSION, SPLITS, ShardOptions, ShardWriter, content_digest
from blt.data.store import ByteStore, Shard, matches_sums, write_sums
from blt.errors import BLTError, require
from blt.io.files import atomic_folder, check_version, digest, flush_to_disk, read_json, write_record
from blt.io.locking import locked

log = logging.getLogger(__name__)


def shard_folder(cache_dir: Path, options: ShardOptions, *identity: object) -> Path:
    """The key has the version of the readers. With that of the format, a new one would orphan the old shards."""
    return (
        cache_dir.absolute()
        / "bytes"
        / digest(1 if options.source.as_before else 2, stable(options), identity)
    )


@dataclass(frozen=True)
class Recipe(ABC):
    folder: Path
    options: ShardOptions

    @abstractmethod
    def write(self, writer: ShardWriter) -> None: ...

    @property
    def manifest(self) -> dict[str, Any]:
        return read_json(self.folder / "manifest.json")

    def shard(self, split: str) -> Shard:
        return Shard.open(self.folder / split, self.manifest, self.options.source.has_pairs, self.repair)

    def is_built(self) -> bool:
        """As far as can be told without reading the data."""
        try:
            manifest = self.manifest
        except BLTError:
            return False
        check_version(manifest, FORMAT_VERSION, self.folder)
        try:
            return all(self.shard(split).has_its_sizes() for split in SPLITS)
        except (KeyError, TypeError):
            return False

    def build(self) -> None:
        if not self.is_built():
            self._build_unless(self.is_built)

    def repair(self) -> None:
        """While a job is reading it, so it must come out the same."""
        self._build_unless(self._is_whole, [self.shard(split).content for split in SPLITS])

    def add_checksums(self) -> None:
        """To a shard of version 1, which has only a digest of the whole."""
        if self.manifest["format_version"] == 1:
            self.repair()
            with self._lock():
                for file in (file for split in SPLITS for file in self.shard(split).files):
                    write_sums(file)
                flush_to_disk(self.folder)
                write_record(
                    self.folder / "manifest.json", self.manifest | {"format_version": FORMAT_VERSION}
                )

    def _is_whole(self) -> bool:
        return self.is_built() and all(_has_its_content(self.shard(split)) for split in SPLITS)

    def _lock(self) -> AbstractContextManager[None]:
        return locked(self.folder.with_suffix(".lock"))

    def _build_unless(self, is_done: Callable[[], bool], expected: list[str] | None = None) -> None:
        with self._lock():
            if is_done():  # Another job has done it while this one waited.
                return
            if self.folder.exists():
                # Only one process meets the damage, whatever its rank.
                log.error(f"Warning: the store in {self.folder} is damaged, and is being built again.")
            with (
                atomic_folder(self.folder, file_by_file=True) as draft,
                ShardWriter(draft, self.options) as writer,
            ):
                self.write(writer)
                require(
                    expected in (None, [split.summary()["digest"] for split in (writer.train, writer.valid)]),
                    f"The store in {self.folder} is damaged, and its data no longer reads as it did. "
                    "Restore it from a copy, or delete it and start a new run.",
                )


def _has_its_content(shard: Shard) -> bool:
    if shard.has_sums:
        return all(map(matches_sums, shard.files))
    starts = shard.starts
    if starts[0] or starts[-1] != len(shard) or not (starts[1:] > starts[:-1]).all():
        return False
    return content_digest(ByteStore.of([shard]).documents()) == shard.content


@dataclass(frozen=True)
class FilesRecipe(Recipe):
    files: tuple[FileIdentity, ...]

    def write(self, writer: ShardWriter) -> None:
        for identity in self.files:
            file, seen = Path(identity[0]), writer.records + writer.broken
            for record in read_file(file, self.options.source, writer.findings):
                writer.add(record, str(file))
            if writer.records + writer.broken == seen:
                writer.findings.warnings.setdefault("no rows", f"{file} holds no records.")
            require(file_identity(file) == identity, f"{file} changed while it was being read.")
        writer.finish()
