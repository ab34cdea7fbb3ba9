"""From a source to its stores. Finished shards are reused, so an interrupted build carries on."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from blt.data import old_stores
from blt.data.config import Paths, Source, listed, reading_options
from blt.data.files.discovery import (
    FileIdentity,
    Splits,
    file_identity,
    find_files,
    is_excluded,
    joined,
    named_splits,
)
from blt.data.files.formats import with_conversations_named
from blt.data.held_out import is_hopeless, rebalanced, split_off_tail
from blt.data.hub import HubSplit, hub_version, stored_bytes
from blt.data.recipes import FilesRecipe, Recipe, shard_folder
from blt.data.report import (
    check_patterns,
    check_separator,
    check_strays,
    describe_files,
    report_reading,
    report_splits,
)
from blt.data.shard import SPLITS, ShardOptions
from blt.data.store import ByteStore, Copies
from blt.data.workers import in_parallel
from blt.distributed.ranks import progress
from blt.errors import BLTError, require
from blt.io.files import OUTPUTS
from blt.text.chat import BYTE_TEMPLATE, ChatTemplate

log = logging.getLogger(__name__)

SHARD_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Pin:
    """What a run records of a source, so as to get the same stores again."""

    # Up to 2, the source is read as in `blt/data/old_stores.py`. Version 1 also shards a hub dataset otherwise, and
    # leaves the held-out share as the hash has made it.
    version: int = 3
    revision: str | None = None  # A hub dataset's commit.

    def applied_to(self, source: Source) -> Source:
        return old_stores.as_read_before(source) if self.version < 3 else source


@dataclass(frozen=True)
class Corpus:
    train: ByteStore
    valid: ByteStore
    weight: float = 1.0
    pin: Pin = Pin()
    copies: Copies | None = None  # What training holds of `valid`, if that has been looked for.

    @cached_property
    def scored(self) -> ByteStore:
        return self.copies.left_of(self.valid) if self.copies else self.valid


@dataclass(frozen=True)
class StoreBuilder:
    cache_dir: Path
    context: int | None = None  # The length that pairs and labelled texts must fit in.
    workers: int = 1
    adds_checksums: bool = False  # To shards of version 1, which takes reading them whole.
    chat_template: ChatTemplate = BYTE_TEMPLATE

    def corpus(self, source: Source, pin: Pin = Pin()) -> Corpus:
        """The source's training and validation stores, built if need be."""
        source = pin.applied_to(source)
        require(
            source.path or source.hub or not source.label_column, "Name the labelled data with data.path."
        )
        self._check_patterns(source)
        splits = joined(parts := self._splits_by_path(source))
        report_splits(source, splits)
        for part in parts:
            check_strays(source, part.train)
        if not (source.names_validation or splits.valid):
            return self._holding_out(source, pin, splits.train)
        if source.path and source.valid_path:
            valid = self.files(replace(source, path=source.valid_path), is_validation=True)
            _refuse_shared_files(splits.train, valid)
        corpus = self._read(source, 0.0, pin, splits.train, is_training=True)
        corpus = replace(corpus, valid=self.validation(source, corpus.pin))
        require(
            corpus.train.digest != corpus.valid.digest,
            "The validation data is the same as the training data.",
        )
        return corpus

    def _holding_out(self, source: Source, pin: Pin, files: list[Path]) -> Corpus:
        fraction, how = source.valid_fraction, "by content"
        corpus = self._read(source, fraction, pin, files, is_training=True)
        if is_hopeless(corpus.train, corpus.valid, fraction):
            everything = (
                self._read(source, 0.0, corpus.pin, files, quietly=True) if len(corpus.valid) else corpus
            )
            train, valid = split_off_tail(everything.train, fraction)
            require(
                len(train) and any(valid.documents()),
                f"{source.label} is too small to hold out a part for validation. Add data, or data.valid_path.",
            )
            corpus, how = (
                replace(corpus, train=train, valid=valid),
                "at the end of the data, since documents are few",
            )
        # The end of a labelled file is often all of one label.
        if (
            pin.version > 1
            and not source.label_column
            and (nearer := rebalanced(corpus.train, corpus.valid, fraction))
        ):
            corpus = replace(corpus, train=nearer[0], valid=nearer[1])
            how = how.replace("by content", "by content and at the end of the data, since documents are few")
        log.info(
            f"{source.label}: {len(corpus.valid) / (len(corpus.train) + len(corpus.valid)):.2%} is held out {how}."
        )
        return corpus

    def validation(self, source: Source, pin: Pin = Pin()) -> ByteStore:
        source = pin.applied_to(source)
        if source.valid_path:
            source = replace(source, path=source.valid_path, hub=None, max_bytes=None)
            return self._read(source, 0.0, pin, self.files(source, is_validation=True)).train
        if source.hub_valid_split:
            return self.whole(replace(source, hub_split=source.hub_valid_split), pin)
        if files := self.splits(source).valid:
            return self._read(source, 0.0, pin, files).train
        return self.corpus(source, pin).valid

    def whole(self, source: Source, pin: Pin = Pin()) -> ByteStore:
        """All of the source, with nothing held out."""
        return self._read(pin.applied_to(source), 0.0, pin, self.files(source)).train

    def splits(self, source: Source) -> Splits:
        return joined(self._splits_by_path(source))

    def is_built(self, source: Source) -> bool:
        """Whether it is made of local files, and `corpus` need not read them."""
        held_out = 0.0 if source.names_validation else source.valid_fraction
        return not source.hub and self.stored_positions(source, held_out) is not None

    def stored_positions(self, source: Source, held_out: float) -> int | None:
        """Of local files, in both splits. None unless their store is built."""
        splits = self.splits(source)
        recipes = self._recipes(self._options(source, 0.0 if splits.valid else held_out), splits.train)
        if not all(recipe.is_built() for recipe in recipes):
            return None
        return sum(len(recipe.shard(split)) for recipe in recipes for split in SPLITS)

    def _options(self, source: Source, held_out: float) -> ShardOptions:
        context = self.context if source.keeps_whole else None
        template = self.chat_template if source.is_chat else None
        return ShardOptions(reading_options(source), held_out, context, template)

    def _read(
        self,
        source: Source,
        held_out: float,
        pin: Pin,
        files: list[Path],
        is_training: bool = False,
        quietly: bool = False,
    ) -> Corpus:
        if source.hub:
            version = pin.revision or hub_version(source, self.cache_dir)
            split = HubSplit(self.cache_dir, self._options(source, held_out), version, SHARD_BYTES)
            pin = replace(pin, revision=version if isinstance(version, str) else None)
            recipes = split.recipes(self.workers, pin.version == 1)
            origin = f"split {source.hub_split}" + (f" at commit {pin.revision}" if pin.revision else "")
        else:
            recipes = self._recipes(self._options(source, held_out), files)
            if not recipes[0].is_built() and (named := with_conversations_named(source, files[0])) != source:
                source, recipes = named, self._recipes(self._options(named, held_out), files)
            origin = "" if quietly else describe_files(source, files)
            self._build_missing(source, recipes)
            if is_training:
                check_separator(source, files, [recipe.manifest for recipe in recipes])
        for recipe in recipes if self.adds_checksums else ():
            recipe.add_checksums()
        shards = [[recipe.shard(split) for recipe in recipes] for split in SPLITS]
        # The last shard is whole, so that a larger max_bytes can use it too.
        if (
            is_cut := source.max_bytes
            and pin.version != 1
            and (excess := sum(map(stored_bytes, recipes)) - source.max_bytes) > 0
        ):
            last = stored_bytes(recipes[-1])
            for each in shards:
                each[-1] = each[-1].first_bytes(each[-1].bytes * (last - excess) / last)
        if not quietly:
            cut = [each[-1] for each in shards if is_cut]
            report_reading(source, origin, [recipe.manifest for recipe in recipes], cut)
        return Corpus(ByteStore.of(shards[0]), ByteStore.of(shards[1]), source.weight, pin)

    def _recipes(self, options: ShardOptions, files: list[Path]) -> list[Recipe]:
        groups: list[list[FileIdentity]] = []
        size = SHARD_BYTES
        for file in files:
            if size >= SHARD_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(identity := file_identity(file))
            size += identity[1]
        return [self._recipe(options, group) for group in groups]

    def _recipe(self, options: ShardOptions, group: list[FileIdentity]) -> Recipe:
        source, before = options.source, replace(options, source=old_stores.as_read_before(options.source))
        old = FilesRecipe(shard_folder(self.cache_dir, before, group), before, tuple(group))
        if (
            old.is_built()
            and old_stores.is_beyond_doubt(old.manifest)
            and old_stores.reads_rows_alike(source)
            and all(old_stores.reads_file_alike(Path(name), source) for name, *_ in group)
        ):
            return old
        return FilesRecipe(shard_folder(self.cache_dir, options, group), options, tuple(group))

    def _build_missing(self, source: Source, recipes: list[Recipe]) -> None:
        missing = [recipe for recipe in recipes if not recipe.is_built()]
        for _ in progress(
            in_parallel(Recipe.build, missing, self.workers), f"Storing {source.label}", "shard", len(missing)
        ):
            pass

    def _found(self, paths: Paths | None) -> dict[str | None, list[Path]]:
        names: Sequence[str | None] = listed(paths) or [None]
        return {path: find_files(path, (self.cache_dir, OUTPUTS)) for path in names}

    def _splits_by_path(self, source: Source, is_validation: bool = False) -> list[Splits]:
        """Each path of a list means what it means alone."""
        parts = []
        for path, found in () if source.hub else self._found(source.path).items():
            files = found
            for pattern in source.exclude:
                matches = {file for file in found if is_excluded(file, pattern, path)}
                # A pattern that covers all of a validation path is there to keep it out of training.
                if not (is_validation and len(matches) == len(found)):
                    files = [file for file in files if file not in matches]
            parts.append(named_splits(files, source) if path else Splits(files, [], []))
        has_files = source.hub or any(map(any, parts))
        require(has_files, f"data.exclude leaves none of the files of {source.label}.")
        return parts

    def files(self, source: Source, is_validation: bool = False) -> list[Path]:
        return joined(self._splits_by_path(replace(source, named_splits=False), is_validation)).train

    def _check_patterns(self, source: Source) -> None:
        if source.exclude and not source.hub:
            found = self._found(source.path) | self._found(source.valid_path or source.path)
            check_patterns(source, [(file, path) for path in found for file in found[path]])


def _refuse_shared_files(train: list[Path], valid: list[Path]) -> None:
    if shared := {*map(Path.resolve, train)} & {*map(Path.resolve, valid)}:
        raise BLTError(
            f"{min(shared)} is in both data.path and data.valid_path, so the validation data is the same "
            "as some training data. Move it, or keep it out of training with data.exclude."
        )
