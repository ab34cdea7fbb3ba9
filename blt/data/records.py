"""Turns a table's rows into documents, whatever file or hub they came from."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from blt.chat import Message, messages_of
from blt.data.config import CONVERSATION_COLUMNS, Source
from blt.errors import BLTError, require

_TEXT_NAMES = {"text", "content"}
_SYSTEM = "system"
_MORE_THAN_A_NUMBER = (str, bytes, list, dict)


class Record(NamedTuple):
    """One document. A text file's comes in chunks, since it may be larger than memory."""

    chunks: Iterable[bytes] = ()
    prompt_bytes: int = 0
    place: int = 0  # The line or row, for messages.
    broken: str = ""  # Why it cannot be read. The records around it can.
    messages: Sequence[Message] | None = None  # A conversation has no bytes until a template writes it.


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
        self._prompt_parts = source.prompt_parts
        self._is_the_only_text = False  # The choice then holds only while no other column has text.
        self._is_named = False  # And here while no other column has such a name.

    def place(self, number: int) -> str:
        return f"{self.origin}, {self.unit} {number}"

    def choose(self, names: Sequence[str], textual: Sequence[str], place: str) -> list[Column]:
        """Those of the text, the conversation, or the prompt and the response. `textual` may hold text."""
        source, prompt_key = self.source, "prompt_column" if self.source.prompt_column else "prompt_template"
        keys = [(prompt_key, name) for _, name in self._prompt_parts]
        keys += [(key, getattr(source, key)) for key in ("column", "response_column", "messages_column")]
        if wanted := [(key, name) for key, name in keys if name]:
            self.columns = [_named(names, key, name, place) for key, name in wanted]
            self._note_other_columns(names)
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

    def _note_other_columns(self, names: Sequence[str]) -> None:
        others = {*names} - {column.name for column in self.columns}
        if self.source.messages_column and _SYSTEM in others:
            self.columns.append(Column(_SYSTEM))
        if self.source.prompt_column == "instruction" and "input" in others:
            self.findings.warnings["input"] = (
                f"{self.origin} has a column 'input', which is left out. data=alpaca takes it too."
            )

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
            if self.source.messages_column:  # Any row may have a system prompt, or lack one.
                return [row[chosen], row.get(_SYSTEM)]
            return [row[column.name] for column in self.columns]
        except KeyError as error:
            raise _Broken(f"{self.place(number)}: the field {error} is missing.") from None

    def of_cells(self, cells: Sequence[object], number: int) -> Record:
        try:
            record = self._conversation(*cells) if self.source.messages_column else self._text_or_pair(cells)
        except _Broken as error:
            return Record(broken=f"{self.place(number)}: {error}")
        except BLTError as error:  # A bad message, which still shows that this is a conversation.
            return Record(broken=f"{self.place(number)}: {error}", messages=())
        texts = record.chunks or (each.content.encode() for each in record.messages or ())
        if sum(map(len, texts)) > self.source.max_record_bytes:
            return Record(broken=over_the_limit(self.place(number), self.source))
        return record._replace(place=number)

    def _conversation(self, cell: object, system: object = None) -> Record:
        items = _within(cell, self.columns[0].inner) or []
        try:
            items = json.loads(items) if isinstance(items, str) else items  # As in a CSV file.
        except (ValueError, RecursionError):
            raise _Broken(
                f"{str(self.columns[0])!r} holds text that is not a JSON list of messages."
            ) from None
        if not isinstance(items, list) or (items and not any(isinstance(each, Mapping) for each in items)):
            raise _Broken(
                f"{str(self.columns[0])!r} must hold a list of objects, each with a role and a content."
            )
        messages = messages_of(items)
        if system and messages and messages[0].role != _SYSTEM:
            messages[:0] = messages_of([{"role": _SYSTEM, "content": system}])
        return Record(messages=messages)

    def _text_or_pair(self, cells: Sequence[object]) -> Record:
        texts = (
            self._bytes(_within(cell, column.inner) if column.inner else cell, column)
            for cell, column in zip(cells, self.columns or [Column("")], strict=True)
        )
        prompt = b"".join(
            fixed.encode() + (next(texts) if name else b"") for fixed, name in self._prompt_parts
        )
        response = next(texts)
        if not self.source.is_chat:
            return Record((prompt + response,), len(prompt))
        # An empty column would leave the template's blank lines at either end.
        turns = {"user": prompt.strip() if self.source.prompt_template else prompt, "assistant": response}
        messages = [
            {"role": role, "content": text.decode(errors="surrogateescape")} for role, text in turns.items()
        ]
        return Record(messages=messages_of(messages))

    def _bytes(self, cell: object, column: Column) -> bytes:
        if isinstance(cell, str):
            try:
                return cell.encode()
            except UnicodeEncodeError:
                raise _Broken("the text holds half of a surrogate pair, or is not validly encoded.") from None
        if self.source.prompt_template and type(cell) in (int, float):
            return str(cell).encode()
        if isinstance(cell, bytes) or cell is None:
            return cell or b""
        if isinstance(cell, list):
            items = [self._bytes(item, column) for item in cell]
            return self.source.join.encode().join(items) if any(items) else b""
        if isinstance(cell, dict):
            raise _Broken(
                f"{str(column)!r} holds objects with the fields {listing(cell)}. Name one, as in "
                f"data.column={column}.FIELD; or if each object is a document, set data.rows={column}."
                + _hint_at_conversations([column.name])
            )
        raise _Broken(f"expected text in {str(column)!r}, not the {type(cell).__name__} {cell!r:.40}.")


def _unclear(place: str, names: Collection[str]) -> str:
    cause = f"{place}: cannot tell which column holds the text."
    return f"{cause} Set data.column to one of: {listing(names)}.{_hint_at_conversations(names)}"


def _hint_at_conversations(names: Collection[str]) -> str:
    found = [name for name in CONVERSATION_COLUMNS if name in names]
    if {"instruction", "input", "output"} <= {*names}:
        return " For instructions, add data=alpaca."
    return f" For conversations, set data.messages_column={found[0]}." if found else ""


def _named(names: Sequence[str], key: str, wanted: str, place: str) -> Column:
    head, _, inner = wanted.partition(".")
    for column in (Column(wanted), Column(head, inner)):
        found = [name for name in names if name == column.name]
        found = found or [name for name in names if name.strip().casefold() == column.name.casefold()]
        require(len(found) < 2, f"{place} has {len(found)} columns named {column.name!r}.")
        if found:
            return column._replace(name=found[0])
    remedy = f"data.{key} can name" if key == "prompt_template" else f"Set data.{key} to one of"
    raise _Broken(f"{place} has no column {wanted!r}. {remedy}: {listing(names)}.")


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
