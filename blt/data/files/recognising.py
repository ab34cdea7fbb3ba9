"""Tells a table of conversations from one of text, by its columns."""

from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path

from blt.data.config import CONVERSATION_COLUMNS, TABLES, Source
from blt.data.files.reading import format_of, read_file
from blt.errors import BLTError

_FIRST_ROWS = 20


def with_conversations_named(source: Source, file: Path) -> Source:
    """Where no column is named and none holds text, one that holds conversations is taken."""
    if (
        source.column
        or source.has_pairs
        or format_of(file, source) not in TABLES
        or _reads(replace(source, strict=True), file)
    ):
        return source
    candidates = (replace(source, messages_column=name) for name in CONVERSATION_COLUMNS)
    return next((each for each in candidates if _reads(replace(each, strict=False), file)), source)


def _reads(source: Source, file: Path) -> bool:
    with suppress(BLTError):
        for record in islice(read_file(file, source), _FIRST_ROWS):
            if record.messages is not None or any(record.chunks):
                return True
            if record.broken and not source.skip_broken:  # It may be endless.
                break
    return False
