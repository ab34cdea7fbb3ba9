"""Tells what was read from a source, and warns of what may not have been meant."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from os.path import commonpath
from pathlib import Path
from typing import Any

from blt.data.config import FORMATS_OF_KEY, Source
from blt.data.files.compression import content_suffix, is_compressed
from blt.data.files.reading import format_of
from blt.data.recipe import Recipe
from blt.data.records import listing
from blt.data.shard import SPLITS
from blt.data.store import Shard
from blt.errors import require

log = logging.getLogger(__name__)

_COUNTS = {
    "empty": "skipped {:,} empty records.",
    "too_long": "skipped {:,} pairs longer than the context.",
    "broken": "skipped {:,} broken records.",
}
_COUNTS_OF_CHAT = _COUNTS | {
    "empty": "skipped {:,} conversations with no reply to train on.",
    "too_long": "skipped {:,} conversations longer than the context.",
    "cut": "cut {:,} conversations after the last reply that fits the context.",
}
_TRAINING_NAME = re.compile(r"(?<![a-z])train(ing)?(?![a-z])")
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|valid|validation|val|dev|eval|heldout|holdout)(set)?(?![a-z])")


def describe_files(source: Source, files: Sequence[Path], excluded: int) -> str:
    if "\\n" in source.join:
        log.warning(
            "Warning: data.join holds a backslash and an n. A line end must be a real one, as in $'\\n'."
        )
    endings = Counter(content_suffix(file) or "with no ending" for file in files)
    counts = ", ".join(f"{count:,} {ending}" for ending, count in endings.most_common(8))
    counts += f", and {len(endings) - 8} more endings" * (len(endings) > 8)
    if len(endings) > 1:
        example = next(
            file
            for file in files
            if (content_suffix(file) or "with no ending") == endings.most_common()[-1][0]
        )
        log.warning(
            f"Warning: {source.label} holds a mix of files ({counts}), and all are read as data, {example.name} too. "
            "data.exclude leaves files out."
        )
    _warn_of_other_splits(source, files)
    _warn_of_idle_keys(source, {format_of(file, source) for file in files})
    return (
        f"{len(files):,} file{'s' * (len(files) > 1)} ({counts}{f'; {excluded:,} excluded' * bool(excluded)})"
    )


def _warn_of_other_splits(source: Source, files: Sequence[Path]) -> None:
    start = len(commonpath(files))
    names = {file: str(file)[start:].lower() for file in files}
    others = [
        file
        for file, name in names.items()
        if _HELD_OUT_NAME.search(name) and not _TRAINING_NAME.search(name)
    ]
    if not any(map(_TRAINING_NAME.search, names.values())):
        # Then only a bare name tells, since source code and prose use these words too.
        others = [file for file in others if _HELD_OUT_NAME.fullmatch(names[file][1:].partition(".")[0])]
    if others:
        log.warning(
            f"Warning: {others[0]} is named like held-out data, and is read along with the training files. "
            "data.exclude leaves it out, and data.valid_path validates on it."
        )


def _warn_of_idle_keys(source: Source, formats: set[str]) -> None:
    for key, applies_to in FORMATS_OF_KEY.items():
        if getattr(source, key) != getattr(Source, key) and formats.isdisjoint(applies_to):
            hint = " To split text at a marker, use data.separator." * (key == "delimiter")
            read_as = " and ".join(sorted(formats))
            log.warning(
                f"Warning: data.{key} has no effect on {source.label}, which is read as {read_as}.{hint}"
            )


def warn_of_old_readers(source: Source, recipes: Sequence[Recipe], files: Sequence[Path]) -> None:
    old = [recipe.folder for recipe in recipes if "columns" not in recipe.manifest]
    if old and any(is_compressed(file) or format_of(file, source) not in ("text", "raw") for file in files):
        log.warning(
            f"Warning: {source.label} was stored by an earlier release, which could miss damage to an archive or take "
            f"the wrong column. To have it read again for a new run, delete {old[0].parent}."
        )


def report_reading(
    source: Source, origin: str, manifests: Sequence[Mapping[str, Any]], cut: Sequence[Shard]
) -> None:
    """`cut` are the shards of which only the start is used. Manifests of version 1 tell less."""
    size = sum(manifest[split]["bytes"] for manifest in manifests for split in SPLITS)
    documents = sum(
        each.get("documents", sum(each[split]["documents"] for split in SPLITS)) for each in manifests
    )
    for shard in cut:
        unused = shard.documents - int(shard.starts.searchsorted(shard.stop))
        size, documents = (
            size - (shard.bytes + shard.documents - shard.stop - unused),
            max(documents - unused, 1),
        )
    cause = next(filter(None, (manifest.get("first_broken") for manifest in manifests)), None)
    require(size or not cause, f"No record of {source.label} can be read. {cause}")
    require(
        size or not any(each.get("too_long") for each in manifests),
        f"Every record of {source.label} is longer than model.context. Raise it.",
    )
    has_rows = any(each.get("empty") for each in manifests)
    require(
        size or not (source.is_chat and has_rows),
        f"{source.label} holds no reply of an assistant to train on.",
    )
    require(size, f"{source.label} is empty: it holds no text.")

    columns = list(dict.fromkeys(column for manifest in manifests for column in manifest.get("columns", ())))
    chosen = f", column{'s' * (len(columns) > 1)} {listing(columns)}" if columns else ""
    log.info(
        f"{source.label}: {origin}{chosen}: {documents:,} document{'s' * (documents > 1)}, {size:,} bytes."
    )
    expected = len({name for _, name in source.prompt_parts if name}) + 1 + bool(source.messages_column)
    if len({column.strip().casefold() for column in columns}) > expected:
        log.warning(
            f"Warning: the files of {source.label} differ in their text column. data.column names one for all."
        )
    for key, sentence in (_COUNTS_OF_CHAT if source.is_chat else _COUNTS).items():
        if count := sum(manifest.get(key, 0) for manifest in manifests):
            first = f" The first: {cause}" if key == "broken" else ""
            log.warning(f"{source.label}: {sentence.format(count)}{first}")
    warnings = {kind: text for each in reversed(manifests) for kind, text in each.get("warnings", {}).items()}
    for text in warnings.values():
        log.warning(f"Warning: {text}")
