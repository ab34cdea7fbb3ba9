"""From a source to its stores. Finished shards are reused, so an interrupted build carries on."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from blt.chat import BYTE_TEMPLATE, ChatTemplate
from blt.data import holding_out
from blt.data.config import Source, reading_options
from blt.data.files.discovery import FileIdentity, file_identity, find_files, is_excluded
from blt.data.files.recognising import with_conversations_named
from blt.data.hub import HubSplit, hub_version, stored_bytes
from blt.data.recipe import FilesRecipe, Recipe, shard_folder
from blt.data.report import describe_files, report_reading, warn_of_old_readers
from blt.data.shard import SPLITS, ShardOptions
from blt.data.store import ByteStore
from blt.data.workers import in_parallel
from blt.distributed.ranks import progress
from blt.errors import BLTError, require
from blt.files import OUTPUTS

log = logging.getLogger(__name__)

SHARD_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Pin:
    """What a run records of a source, so as to get the same stores again."""

    # Version 1 shards a hub dataset otherwise, and leaves the held-out share as the hash has made it.
    version: int | None = None
    revision: str | None = None  # A hub dataset's commit.


@dataclass(frozen=True)
class Corpus:
    train: ByteStore
    valid: ByteStore
    weight: float = 1.0
    pin: Pin = Pin()
    is_new: bool = False  # Whether any of its training shards was built just now.
    in_version_1: "Corpus | None" = None  # Where that differs.
    overlap: float | None = None  # The share of `valid` that training holds too, if that has been measured.


@dataclass(frozen=True)
class StoreBuilder:
    cache_dir: Path
    context: int | None = None  # The length that prompt and response pairs must fit in.
    workers: int = 1
    adds_checksums: bool = False  # To shards of version 1, which takes reading them whole.
    chat_template: ChatTemplate = BYTE_TEMPLATE

    def corpus(self, source: Source, pin: Pin = Pin()) -> Corpus:
        """The source's training and validation stores, built if need be."""
        self._warn_of_idle_patterns(source)
        if source.names_validation:
            self._refuse_shared_files(source)
            corpus = self._read(source, 0.0, pin)
            corpus = replace(corpus, valid=self.validation(source, corpus.pin))
            require(
                corpus.train.digest != corpus.valid.digest,
                "The validation data is the same as the training data.",
            )
            return corpus
        corpus, fraction, how = (
            self._read(source, source.valid_fraction, pin),
            source.valid_fraction,
            "by content",
        )
        if holding_out.is_hopeless(corpus.train, corpus.valid, fraction):
            everything = self._read(source, 0.0, corpus.pin, quietly=True) if len(corpus.valid) else corpus
            train, valid = holding_out.split_off_tail(everything.train, fraction)
            require(
                len(train) and any(valid.documents()),
                f"{source.label} is too small to hold out a part for validation. Add data, or data.valid_path.",
            )
            corpus, how = (
                replace(corpus, train=train, valid=valid),
                "at the end of the data, since documents are few",
            )
        if corpus.pin.version != 1 and (
            nearer := holding_out.rebalanced(corpus.train, corpus.valid, fraction)
        ):
            earlier = replace(corpus, pin=replace(corpus.pin, version=1))
            corpus = replace(corpus, train=nearer[0], valid=nearer[1], in_version_1=earlier)
            how = how.replace("by content", "by content and at the end of the data, since documents are few")
        log.info(
            f"{source.label}: {len(corpus.valid) / (len(corpus.train) + len(corpus.valid)):.2%} is held out {how}."
        )
        return corpus

    def validation(self, source: Source, pin: Pin = Pin()) -> ByteStore:
        if source.valid_path:
            return self.whole(self._validation_source(source))
        if source.hub_valid_split:
            return self.whole(replace(source, hub_split=source.hub_valid_split), pin)
        return self.corpus(source, pin).valid

    def whole(self, source: Source, pin: Pin = Pin()) -> ByteStore:
        """All of the source, with nothing held out."""
        return self._read(source, 0.0, pin).train

    def stored_positions(self, source: Source, held_out: float) -> int | None:
        """Of local files, in both splits. None unless their store is built."""
        recipes = self._recipes(self._options(source, held_out), self.files(source)[0])
        if not all(recipe.is_built() for recipe in recipes):
            return None
        return sum(len(recipe.shard(split)) for recipe in recipes for split in SPLITS)

    def _options(self, source: Source, held_out: float) -> ShardOptions:
        context, template = (
            self.context if source.has_pairs else None,
            self.chat_template if source.is_chat else None,
        )
        return ShardOptions(reading_options(source), held_out, context, template)

    def _read(self, source: Source, held_out: float, pin: Pin, quietly: bool = False) -> Corpus:
        if source.hub:
            version = pin.revision or hub_version(source, self.cache_dir)
            split = HubSplit(self.cache_dir, self._options(source, held_out), version, SHARD_BYTES)
            pin = Pin(
                pin.version or (1 if split.has_version_1() else 2),
                version if isinstance(version, str) else None,
            )
            recipes, is_new = split.recipes(self.workers, pin.version == 1)
            origin = f"split {source.hub_split}" + (f" at commit {pin.revision}" if pin.revision else "")
        else:
            files, excluded = self.files(source)
            recipes = self._recipes(self._options(source, held_out), files)
            if not recipes[0].is_built() and (named := with_conversations_named(source, files[0])) != source:
                source, recipes = named, self._recipes(self._options(named, held_out), files)
            origin, pin = "" if quietly else describe_files(source, files, excluded), Pin(pin.version or 2)
            is_new = self._build_missing(source, recipes)
            warn_of_old_readers(source, () if quietly else recipes, files)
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
        return Corpus(ByteStore.of(shards[0]), ByteStore.of(shards[1]), source.weight, pin, is_new)

    def _recipes(self, options: ShardOptions, files: list[Path]) -> list[Recipe]:
        groups: list[list[FileIdentity]] = []
        size = SHARD_BYTES
        for file in files:
            if size >= SHARD_BYTES:
                groups.append([])
                size = 0
            groups[-1].append(identity := file_identity(file))
            size += identity[1]
        return [
            FilesRecipe(shard_folder(self.cache_dir, options, group), options, tuple(group))
            for group in groups
        ]

    def _build_missing(self, source: Source, recipes: list[Recipe]) -> bool:
        missing = [recipe for recipe in recipes if not recipe.is_built()]
        for _ in progress(
            in_parallel(Recipe.build, missing, self.workers), f"Storing {source.label}", "shard", len(missing)
        ):
            pass
        return bool(missing)

    def files(self, source: Source) -> tuple[list[Path], int]:
        """And how many `exclude` has left out."""
        found = find_files(source.path, (self.cache_dir, OUTPUTS))
        files = [
            file for file in found if not any(is_excluded(file, each, source.path) for each in source.exclude)
        ]
        require(files, f"data.exclude leaves none of the files of {source.label}.")
        return files, len(found) - len(files)

    def _warn_of_idle_patterns(self, source: Source) -> None:
        if source.exclude and not source.hub:
            paths = {source.path, source.valid_path or source.path}
            found = [(file, path) for path in paths for file in find_files(path, (self.cache_dir, OUTPUTS))]
            for pattern in source.exclude:
                if not any(is_excluded(file, pattern, path) for file, path in found):
                    log.warning(f"Warning: {pattern!r} in data.exclude matches no file of {source.label}.")

    def _validation_source(self, source: Source) -> Source:
        """A pattern that covers all of the validation data is there to keep it out of training."""
        path, files = source.valid_path, find_files(source.valid_path, (self.cache_dir, OUTPUTS))
        exclude = tuple(
            each for each in source.exclude if not all(is_excluded(file, each, path) for file in files)
        )
        return replace(source, path=path, hub=None, max_bytes=None, exclude=exclude)

    def _refuse_shared_files(self, source: Source) -> None:
        if source.path and source.valid_path:
            train, valid = (
                {file.resolve() for file in self.files(each)[0]}
                for each in (source, self._validation_source(source))
            )
            if shared := train & valid:
                raise BLTError(
                    f"{min(shared)} is in both data.path and data.valid_path, so the validation data is the same "
                    "as some training data. Move it, or keep it out of training with data.exclude."
                )
