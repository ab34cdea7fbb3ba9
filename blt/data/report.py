"""Tells what was read from a source, and refuses what cannot have been meant."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from os.path import commonpath
from pathlib import Path
from typing import Any

from blt.data.config import FORMATS_OF_KEY, Source, label_of
from blt.data.files.discovery import Splits, is_excluded
from blt.data.files.formats import format_of
from blt.data.files.opened import content_suffix
from blt.data.records import Findings, listing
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
_COUNTS_OF_LABELS = _COUNTS | {
    "too_long": "skipped {:,} texts longer than the context.",
    "cut": "cut {:,} texts to the context.",
}


def report_splits(source: Source, splits: Splits) -> None:
    def named(files: list[Path]) -> str:
        ends = [*splits.train[:1], *splits.train[-1:]]
        return label_of([str(file.relative_to(commonpath([file, *ends]))) for file in files])

    valid = [] if source.names_validation else splits.valid
    unused = sorted({*splits.valid, *splits.unused} - {*valid})
    facts = [f"validating on {named(valid)}"] * bool(valid) + [f"not training on {named(unused)}"] * bool(
        unused
    )
    if facts:
        log.info(f"{source.label}: {'; '.join(facts)}. data.named_splits=false would read all files alike.")


def check_patterns(source: Source, found: Sequence[tuple[Path, str | None]]) -> None:
    """`found` are the files before any is excluded, each with the path that was searched."""
    for pattern in source.exclude:
        if not any(is_excluded(file, pattern, path) for file, path in found):
            fact = f"{pattern!r} in data.exclude matches no file of {source.label}."
            names = {name for file, _ in found for name in file.parts[-2:]}
            if close := get_close_matches(Path(pattern).name, names, 1, 0.8):
                Findings().doubt(source, "pattern", f"{fact} Did you mean {close[0]!r}?")
            log.warning(f"Warning: {fact}")
    count = len({file for file, path in found for each in source.exclude if is_excluded(file, each, path)})
    log.info(f"{source.label}: data.exclude leaves out {count:,} file{'s' * (count != 1)}.")


def check_strays(source: Source, files: Sequence[Path]) -> None:
    """Beside a dataset's shards, a file of an unknown kind is more likely a script or half a download than text."""
    forms = {file: format_of(file, source) for file in files}
    shards = [file for file, form in forms.items() if form not in ("text", "raw", "json")]
    strays = [
        file for file, form in forms.items() if form == "text" and content_suffix(file) not in (".txt", ".md")
    ]
    if shards and strays and len(strays) <= len(shards):
        fact = f"{strays[0]} lies beside {forms[shards[0]]} files, and would be trained on as plain text."
        Findings().doubt(source, "stray", f"{fact} Leave it out with data.exclude.")


def check_separator(source: Source, files: Sequence[Path], manifests: Sequence[Mapping[str, Any]]) -> None:
    """One file among many may be a single document."""
    missing = [each.get("warnings", {}).get("marker") for each in manifests]
    if all(missing) and sum(each["documents"] for each in manifests) <= len(files):
        Findings().doubt(source, "marker", missing[0])


def describe_files(source: Source, files: Sequence[Path]) -> str:
    endings = Counter(content_suffix(file) or "with no ending" for file in files)
    counts = ", ".join(f"{count:,} {ending}" for ending, count in endings.most_common(8))
    counts += f", and {len(endings) - 8} more endings" * (len(endings) > 8)
    _warn_of_idle_keys(source, {format_of(file, source) for file in files})
    return f"{len(files):,} file{'s' * (len(files) > 1)} ({counts})"


def _warn_of_idle_keys(source: Source, formats: set[str]) -> None:
    for key, applies_to in FORMATS_OF_KEY.items():
        if getattr(source, key) != getattr(Source, key) and formats.isdisjoint(applies_to):
            hint = " To split text at a marker, use data.separator." * (key == "delimiter")
            read_as = " and ".join(sorted(formats))
            log.warning(
                f"Warning: data.{key} has no effect on {source.label}, which is read as {read_as}.{hint}"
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
    chosen_alike = {
        "text" if (name := column.strip().casefold()) == "content" else name for column in columns
    }
    if len(chosen_alike) > 1 and not (source.keeps_whole or source.column):
        fact = f"The files of {source.label} differ in their text column: {listing(columns)}."
        Findings().doubt(
            source,
            "columns",
            f"{fact} Name one with data.column, and leave other files out with data.exclude.",
        )
    sentences = _COUNTS_OF_CHAT if source.is_chat else _COUNTS_OF_LABELS if source.label_column else _COUNTS
    for key, sentence in sentences.items():
        if count := sum(manifest.get(key, 0) for manifest in manifests):
            first = f" The first: {cause}" if key == "broken" else ""
            log.warning(f"{source.label}: {sentence.format(count)}{first}")
    warnings = {kind: text for each in reversed(manifests) for kind, text in each.get("warnings", {}).items()}
    for text in warnings.values():
        log.warning(f"Warning: {text}")
