"""The stores of releases up to 0.2.0, whose readers made other documents of some files.

A run that began then goes on with what it had, also if its stores must be built again. A new run takes such a store
only if today's readers would give the same.
"""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, ClassVar

from blt.data.config import CONVERSATION_COLUMNS, Source
from blt.data.files.formats import OF_RECORDS
from blt.data.files.opened import content_suffix, is_compressed


@dataclass(frozen=True)
class _EarlierSource(Source):
    as_before: ClassVar[bool] = True


def as_read_before(source: Source) -> Source:
    return _EarlierSource(**{each.name: getattr(source, each.name) for each in fields(Source)})


def reads_rows_alike(source: Source) -> bool:
    return not (source.keeps_whole or source.skip_broken or "\\n" in source.join)


def reads_file_alike(file: Path, source: Source) -> bool:
    is_unpacked_now = source.format == "raw" and is_compressed(file)
    return content_suffix(file) not in (*OF_RECORDS, ".warc") and not is_unpacked_now


def is_beyond_doubt(manifest: Mapping[str, Any]) -> bool:
    """Release 0.1.0 recorded neither its columns nor its doubts."""
    columns = {column.strip().casefold() for column in manifest.get("columns", ())}
    return manifest.get("warnings") == {} and columns.isdisjoint(CONVERSATION_COLUMNS)
