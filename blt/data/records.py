"""Turns a table's rows into documents, whatever file or hub they came from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from blt.data.config import Source
from blt.errors import BLTError, require

_TEXT_NAMES = {"text", "content"}
_MORE_THAN_A_NUMBER = (str, bytes, list, dict)


class Record(NamedTuple):
    """One document. A text file's comes in chunks, since it may be larger than memory."""

    chunks: Iterable[bytes] = ()
    prompt_bytes: int = 0
    place: int = 0  # The line or row, for messages.
    broken: str = ""  # Why it cannot be read. The records around it can.


@dataclass
class Findings:
    """What reading has shown. It is kept with the store, so that every run can tell it."""

    columns: list[str] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)  # The first of each kind.


class Column(NamedTuple):
    name: str
    inner: str = ""  # The dotted path of a field within it.

    def __str__(self) -> str:
        return f"{self.name}.{self.inner}" if self.inner else self.name


class _Broken(BLTError):
    pass


def over_the_limit(place: str, source: Source) -> str:
    return (
        f"{place}: the record is over the limit of {source.max_record_bytes:,} bytes. "
        "Split it, or raise data.max_record_bytes."
    )


def listing(names: Iterable[object]) -> str:
    return ", ".join(repr(str(name)[:60]) for name in list(names)[:30])


class RowReader:
    """Takes from each row the columns that were chosen on the first."""

    def __init__(self, source: Source, origin: str, unit: str, findings: Findings) -> None:
        self.source, self.origin, self.unit, self.findings = source, origin, unit, findings
        self.columns: list[Column] = []
        self._is_the_only_text = False  # The choice then holds only while no other column has text.
        self._is_named = False  # And here while no other column has such a name.

    def place(self, number: int) -> str:
        return f"{self.origin}, {self.unit} {number}"

    def choose(self, names: Sequence[str], textual: Sequence[str], place: str) -> list[Column]:
        """The text column, or the prompt and response columns. `textual` are those that may hold text."""
        keys = [key for key in ("column", "prompt_column", "response_column") if getattr(self.source, key)]
        if keys:
            self.columns = [_named(names, key, getattr(self.source, key), place) for key in keys]
        else:
            named = [name for name in names if name.strip().casefold() in _TEXT_NAMES]
            if len(candidates := named or textual) != 1:
                raise (BLTError if candidates else _Broken)(_unclear(place, names))
            self.columns, self._is_the_only_text = [Column(candidates[0])], not named
            self._is_named = bool(named)
        self.findings.columns += [
            str(each) for each in self.columns if str(each) not in self.findings.columns
        ]
        return self.columns

    def record(self, row: object, number: int) -> Record:
        try:
            return self.of_cells(self._cells(row, number), number)
        except _Broken as error:
            return Record(broken=str(error))

    def _cells(self, row: object, number: int) -> list[object]:
        if isinstance(row, str) and not self.source.has_pairs:
            return [row]
        if not isinstance(row, Mapping):
            raise _Broken(f"{self.place(number)}: expected an object, not {type(row).__name__}.")
        if not self.columns:
            # Nested and null fields are rivals, or an id beside a list of messages would pass for the text.
            textual = [name for name, value in row.items() if not isinstance(value, int | float)]
            self.choose(list(row), textual, self.place(number))
        chosen = self.columns[0].name
        if self._is_the_only_text and any(
            name != chosen and isinstance(value, _MORE_THAN_A_NUMBER) for name, value in row.items()
        ):
            raise BLTError(_unclear(self.place(number), {chosen: None, **row}))
        if self._is_named and any(name in row and name != chosen for name in _TEXT_NAMES):
            raise BLTError(_unclear(self.place(number), {chosen: None, **row}))
        try:
            return [row[column.name] for column in self.columns]
        except KeyError as error:
            raise _Broken(f"{self.place(number)}: the field {error} is missing.") from None

    def of_cells(self, cells: Sequence[object], number: int) -> Record:
        columns = self.columns or [Column("")]
        try:
            parts = [
                self._bytes(_within(cell, column.inner) if column.inner else cell, column)
                for cell, column in zip(cells, columns, strict=True)
            ]
        except _Broken as error:
            return Record(broken=f"{self.place(number)}: {error}")
        text = b"".join(parts)
        if len(text) > self.source.max_record_bytes:
            return Record(broken=over_the_limit(self.place(number), self.source))
        return Record((text,), len(text) - len(parts[-1]), number)

    def _bytes(self, cell: object, column: Column) -> bytes:
        if isinstance(cell, str):
            try:
                return cell.encode()
            except UnicodeEncodeError:
                raise _Broken("the text holds half of a surrogate pair, or is not validly encoded.") from None
        if isinstance(cell, bytes) or cell is None:
            return cell or b""
        if isinstance(cell, list):
            items = [self._bytes(item, column) for item in cell]
            return self.source.join.encode().join(items) if any(items) else b""
        if isinstance(cell, dict):
            raise _Broken(
                f"{str(column)!r} holds objects with the fields {listing(cell)}. Name one, as in "
                f"data.column={column}.FIELD; or if each object is a document, set data.rows={column}."
            )
        raise _Broken(f"expected text in {str(column)!r}, not the {type(cell).__name__} {cell!r:.40}.")


def _unclear(place: str, names: Iterable[str]) -> str:
    return f"{place}: cannot tell which column holds the text. Set data.column to one of: {listing(names)}."


def _named(names: Sequence[str], key: str, wanted: str, place: str) -> Column:
    head, _, inner = wanted.partition(".")
    for column in (Column(wanted), Column(head, inner)):
        found = [name for name in names if name == column.name]
        found = found or [name for name in names if name.strip().casefold() == column.name.casefold()]
        require(len(found) < 2, f"{place} has {len(found)} columns named {column.name!r}.")
        if found:
            return column._replace(name=found[0])
    raise _Broken(f"{place} has no column {wanted!r}. Set data.{key} to one of: {listing(names)}.")


def _within(value: Any, path: str) -> object:
    """A number picks an item of a list. Any other name is looked up in each item."""
    if not path or value is None:
        return value
    head, _, rest = path.partition(".")
    if isinstance(value, list) and not head.isdecimal():
        return [_within(item, path) for item in value]
    if isinstance(value, list) and int(head) < len(value):
        return _within(value[int(head)], rest)
    if isinstance(value, dict) and (path in value or head in value):
        return value[path] if path in value else _within(value[head], rest)
    others = f" There are {listing(value)}." if isinstance(value, dict) else ""
    raise _Broken(f"the nested field {head!r} is missing.{others}")
