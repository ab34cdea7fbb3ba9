"""Turns a table's rows into documents, whatever file or hub they came from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from blt.data.config import Source
from blt.errors import BLTError, require

_TEXT_NAMES = {"text", "content"}


class Record(NamedTuple):
    """One document. A text file's comes in chunks, since it may be larger than memory."""

    chunks: Iterable[bytes]
    prompt_bytes: int = 0
    place: int = 0  # The line or row, for messages.


def too_large(place: str, source: Source) -> BLTError:
    return BLTError(
        f"{place}: the record is over the limit of {source.max_record_bytes:,} bytes. "
        "Split it, or raise data.max_record_bytes."
    )


def choose_columns(names: Sequence[str], textual: Sequence[str], source: Source, place: str) -> list[str]:
    """The text column, or the prompt and response columns. `textual` are those that can hold text."""
    listing = ", ".join(repr(name[:60]) for name in names[:30])

    def find(key: str, wanted: str) -> str:
        found = [name for name in names if name == wanted]
        found = found or [name for name in names if name.strip().casefold() == wanted.casefold()]
        require(found, f"{place} has no column {wanted!r}. Set data.{key} to one of: {listing}.")
        require(len(found) == 1, f"{place} has {len(found)} columns named {wanted!r}.")
        return found[0]

    keys = [key for key in ("column", "prompt_column", "response_column") if getattr(source, key)]
    if keys:
        return [find(key, getattr(source, key)) for key in keys]
    candidates = [name for name in names if name.strip().casefold() in _TEXT_NAMES] or list(textual)
    require(
        len(candidates) == 1,
        f"{place}: cannot tell which column holds the text. Set data.column to one of: {listing}.",
    )
    return candidates


class RowReader:
    """Takes from each row the columns that were chosen on the first."""

    def __init__(self, source: Source, origin: str, unit: str, columns: list[str] | None = None) -> None:
        self.source, self.origin, self.unit, self.columns = source, origin, unit, columns

    def place(self, number: int) -> str:
        return f"{self.origin}, {self.unit} {number}"

    def record(self, row: object, number: int) -> Record:
        if isinstance(row, str) and not self.source.has_pairs:
            return self.of_cells([row], number)
        if not isinstance(row, Mapping):
            raise BLTError(f"{self.place(number)}: expected an object, not {type(row).__name__}.")
        if self.columns is None:
            # Nested and null fields are rivals, or an id beside a list of messages would pass for the text.
            textual = [name for name, value in row.items() if not isinstance(value, int | float)]
            self.columns = choose_columns(list(row), textual, self.source, self.place(number))
        try:
            return self.of_cells([row[column] for column in self.columns], number)
        except KeyError as error:
            raise BLTError(f"{self.place(number)}: the field {error} is missing.") from None

    def of_cells(self, cells: Sequence[object], number: int) -> Record:
        parts = [self._bytes(cell, number) for cell in cells]
        text = b"".join(parts)
        if len(text) > self.source.max_record_bytes:
            raise too_large(self.place(number), self.source)
        return Record((text,), len(text) - len(parts[-1]), number)

    def _bytes(self, cell: object, number: int) -> bytes:
        if isinstance(cell, str):
            try:
                return cell.encode()
            except UnicodeEncodeError:
                raise BLTError(f"{self.place(number)}: the text holds half of a surrogate pair.") from None
        if isinstance(cell, bytes) or cell is None:
            return cell or b""
        raise BLTError(f"{self.place(number)}: expected text, not the {type(cell).__name__} {cell!r:.40}.")
