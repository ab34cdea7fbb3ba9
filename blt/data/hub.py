"""Streams a dataset from the hub, or from a local dataset folder, through `datasets`.

Each of its files becomes a chain of shards of fixed sizes, so the shards do not depend on `max_bytes`, on the
number of workers or on interruptions. A stream is resumed by counting records: the library's own state is wrong
in some versions.
"""

import multiprocessing
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from pathlib import Path
from typing import Any

from blt.data import old_stores
from blt.data.config import Source
from blt.data.files.discovery import file_identity, find_files
from blt.data.recipes import Recipe, shard_folder
from blt.data.records import Findings, Record, RowReader
from blt.data.shard import SPLITS, ShardOptions, ShardWriter
from blt.data.workers import in_parallel
from blt.distributed.ranks import progress
from blt.errors import BLTError, first_line
from blt.io.files import digest, read_json, write_record
from blt.io.locking import locked

# A file's shards grow from this size, so that a small max_bytes streams little.
FIRST_SHARD_BYTES = 2**20


def hub_version(source: Source, cache_dir: Path, refresh: bool = False) -> object:
    """The commit, which is looked up once and then kept; or for a local folder, its files."""
    assert source.hub
    if Path(source.hub).is_dir():
        return [file_identity(file) for file in find_files(source.hub, [cache_dir])]
    if re.fullmatch("[0-9a-f]{40}", source.hub_revision or ""):
        return source.hub_revision
    pin = cache_dir / "hub" / f"{digest(source.hub, source.hub_revision)}.json"
    if refresh or not pin.exists():
        with locked(pin.with_suffix(".lock")):
            if refresh or not pin.exists():
                write_record(
                    pin, {"dataset": source.hub, "revision": source.hub_revision, "commit": _commit(source)}
                )
    return read_json(pin)["commit"]


def _commit(source: Source) -> str | None:
    from huggingface_hub import HfApi

    try:
        return HfApi().dataset_info(str(source.hub), revision=source.hub_revision).sha
    except Exception as error:  # Whatever the HTTP client raises.
        raise BLTError(
            f"Cannot look up the dataset {source.hub}: {first_line(error)}\n"
            "Check its name. To train offline, first run `blt prepare` with the same keys where the hub can be reached."
        ) from None


def stored_bytes(recipe: Recipe) -> int:
    manifest = recipe.manifest
    return sum(manifest[split]["bytes"] for split in SPLITS)


@dataclass
class HubSplit:
    cache_dir: Path
    options: ShardOptions
    version: object
    shard_bytes: int
    _dataset: Any = field(default=None, repr=False)
    # The file, its next row, and its records from there.
    _stream: tuple[int | None, int, Iterator[Record]] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        source = self.options.source
        self.name, self.limit = f"{source.hub} ({source.hub_split})", source.max_bytes or 2**62
        self.findings = Findings()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dataset": None, "_stream": None}

    def recipes(self, workers: int, version_1: bool) -> list[Recipe]:
        """The built shards that hold `max_bytes`."""
        recipes: list[Recipe] = []
        stored, is_new, by_file = 0, False, dict[int | None, int]()
        for recipe in progress(
            self._chain(None) if version_1 else self._chains(), f"Streaming {self.name}", "shard"
        ):
            if not recipe.is_built():
                if workers > 1 and not (is_new or version_1):
                    self._build_ahead(by_file, workers)
                recipe.build()
                is_new = True
            recipes.append(recipe)
            by_file[recipe.file] = by_file.get(recipe.file, 0) + (size := stored_bytes(recipe))
            if (stored := stored + size) >= self.limit:
                break
        self._dataset = self._stream = None
        return recipes

    def _chains(self) -> Iterator["_Piece"]:
        for file in count():
            for piece in self._chain(file):
                yield piece
            if file + 1 == piece.manifest["files"]:
                return

    def _chain(self, file: int | None) -> Iterator["_Piece"]:
        """Build each before asking for the next. Version 1 had one chain for all files, which ended at the limit."""
        first_row = stored = 0
        for number in count():
            size = self.limit - stored if file is None else FIRST_SHARD_BYTES * 8 ** min(number, 8)
            folder = self._folder(file, number)
            yield (piece := _Piece(folder, self.options, self, file, first_row, min(size, self.shard_bytes)))
            if (state := piece.manifest["continues_from"]) is None:
                return
            first_row, stored = state["rows"], stored + stored_bytes(piece)

    def _folder(self, file: int | None, number: int) -> Path:
        # The commit is in the key, so how it was named must not be.
        source = replace(self.options.source, hub_revision=None)
        if source.column and old_stores.reads_rows_alike(
            source
        ):  # What was downloaded before serves as it is.
            source = old_stores.as_read_before(source)
        if file is None:
            return shard_folder(self.cache_dir, replace(self.options, source=source), self.version, number)
        source = replace(source, max_bytes=None, hub_valid_split=None)
        return shard_folder(self.cache_dir, replace(self.options, source=source), self.version, file, number)

    def _build_ahead(self, known: dict[int | None, int], workers: int) -> None:
        """A worker takes a file, and stops once that and those before it have enough between them."""
        files = range(self.dataset().num_shards)
        sizes = multiprocessing.RawArray("q", [known.get(file, 0) for file in files])
        for _ in progress(
            in_parallel(partial(self._build_file, sizes), files, workers), f"Streaming {self.name}", "file"
        ):
            pass

    def _build_file(self, sizes: Any, file: int) -> None:
        stored = 0
        for piece in self._chain(file):
            if sum(sizes[:file]) + stored >= self.limit:
                return
            piece.build()
            stored += stored_bytes(piece)
            sizes[file] = max(stored, sizes[file])

    def dataset(self) -> Any:
        if self._dataset is None:
            # Otherwise even a local folder is reported to a download counter.
            os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
            import datasets

            source, revision = self.options.source, self.version if isinstance(self.version, str) else None
            try:
                self._dataset = datasets.load_dataset(
                    source.hub, source.hub_config, split=source.hub_split, revision=revision, streaming=True
                )
            except Exception as error:  # The library has no common base class.
                raise BLTError(f"Cannot open the dataset {self.name}: {first_line(error)}") from None
        return self._dataset

    def records(self, file: int | None, first_row: int) -> Iterator[Record]:
        """The stream stays open, for the shard that begins where its reader stops."""
        if self._stream is None or self._stream[:2] != (file, first_row):
            self._stream = file, first_row, islice(self._read(file), first_row, None)
        stream = self._stream[2]
        for row, record in enumerate(stream, first_row + 1):
            self._stream = file, row, stream
            yield record

    def _read(self, file: int | None) -> Iterator[Record]:
        dataset, number = self.dataset(), 0
        name = self.name if file is None else f"{self.name}, file {file + 1} of {dataset.num_shards}"
        rows = RowReader(self.options.source, name, "record", self.findings)
        try:
            for number, row in enumerate(
                dataset if file is None else dataset.shard(dataset.num_shards, file), 1
            ):
                yield rows.record(row, number)
        except BLTError:
            raise
        except Exception as error:
            raise BLTError(
                f"Reading {name} failed after record {number}: {first_line(error)}\n"
                "Run the command again to carry on from the last finished shard."
            ) from None


@dataclass(frozen=True)
class _Piece(Recipe):
    split: HubSplit
    file: int | None
    first_row: int
    size: int

    def write(self, writer: ShardWriter) -> None:
        split, row = self.split, self.first_row
        for record in split.records(self.file, row):
            writer.add(record, split.name)
            row += 1
            if writer.size >= self.size:
                break
        writer.findings, files = split.findings, split.dataset().num_shards
        writer.finish(continues_from={"rows": row} if writer.size >= self.size else None, files=files)
