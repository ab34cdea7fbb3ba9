"""Turns a table's rows into documents, whatever file or hub they came from."""

import json
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from blt.data import labels
from blt.data.config import CONVERSATION_COLUMNS, Source
from blt.documents import Labelled, LabelUnit
from blt.errors import BLTError, require
from blt.text.chat import Message, is_empty, messages_of

_TEXT_NAMES, _WORD_NAMES = {"text", "content"}, {"tokens", "words"}
# Beside a conversation's own columns, those that add to it, and those that we cannot honour.
_SYSTEM, _HISTORY = ("system", "system_prompt"), "history"
_MEDIA = ("images", "image", "videos", "audios")
_UNSUPPORTED = ("tools", "functions", "documents", *_MEDIA, "rejected", "kto_tag")
_MORE_THAN_A_NUMBER = (str, bytes, list, dict)


class Record(NamedTuple):
    """One document. A text file's comes in chunks, since it may be larger than memory."""

    chunks: Iterable[bytes] = ()
    prompt_bytes: int = 0
    place: int = 0  # The line or record, for messages.
    broken: str = ""  # Why it cannot be read. The records around it can.
    messages: Sequence[Message] | None = None  # A conversation has no bytes until a template writes it.
    labelled: Labelled | None = None
    unit: LabelUnit = "text"  # What each of its labels is for.


@dataclass
class Findings:
    """What reading has shown. It is kept with the store, so that every run can tell it."""

    columns: list[str] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)  # The first of each kind.

    def doubt(self, source: Source, kind: str, message: str) -> None:
        """For a reading that is more likely wrong than meant."""
        require(
            source.as_before or not source.strict,
            f"{message} If it is right as it is, set data.strict=false.",
        )
        self.warnings.setdefault(kind, message)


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
        self.columns: list[Column] = []  # Those to read.
        self._own: list[Column] = []  # Those of the text, the conversation, or the prompt and the response.
        self._prompt_parts = source.prompt_parts
        self._join = (source.join if source.as_before else source.join.replace("\\n", "\n")).encode()
        self._is_the_only_text = False  # The choice then holds only while no other column has text.
        self._is_named = False  # And here while no other column has such a name.

    def place(self, number: int) -> str:
        return f"{self.origin}, {self.unit} {number}"

    def choose(self, names: Sequence[str], textual: Sequence[str], place: str) -> list[Column]:
        """`textual` are the columns that may hold text."""
        source, prompt_key = self.source, "prompt_column" if self.source.prompt_column else "prompt_template"
        keys = [(prompt_key, name) for _, name in self._prompt_parts]
        label = []
        if source.label_column:
            label = [_named(names, "label_column", source.label_column, place)] if source.reads_labels else []
            others = [name for name in names if not self._holds_labels(name)]
            textual = [name for name in textual if name in others] or others
        keys += [(key, getattr(source, key)) for key in ("column", "response_column", "messages_column")]
        if wanted := [(key, name) for key, name in keys if name]:
            known = [
                *names,
                *(name for _, name in wanted if self._may_lack(name) and name not in map(_plain, names)),
            ]
            self._own = [_named(known, key, name, place) for key, name in wanted]
        else:
            words = [name for name in names if source.tagged and _plain(name) in _WORD_NAMES]
            named = words or [name for name in names if _plain(name) in _TEXT_NAMES]
            if len(candidates := named or textual) != 1:
                raise (BLTError if candidates else _Broken)(_unclear(place, names))
            self._own, self._is_the_only_text = [Column(candidates[0])], not named
            self._is_named = bool(named) and not words
        self._own += label
        self.columns = [each for each in self._own if each.name in names]
        self.columns += map(Column, self._beside(dict(zip(names, names, strict=True))).values())
        self.findings.columns += [
            str(each) for each in self.columns if str(each) not in self.findings.columns
        ]
        return self.columns

    def _holds_labels(self, name: str) -> bool:
        wanted = _plain(self.source.label_column or "")
        return bool(wanted) and _plain(name) in (wanted, wanted.partition(".")[0])

    def _may_lack(self, name: str) -> bool:
        """Instructions that need no input often have no such field."""
        return name == "input" and len(self._prompt_parts) > 1 and not self.source.as_before

    def _beside(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """The cells of other columns that bear on a prompt. Any row may have them, or lack them."""
        source = self.source
        if source.as_before:
            return {"system": row["system"]} if source.messages_column and "system" in row else {}
        wanted = (*_SYSTEM, _HISTORY, *_UNSUPPORTED, *["input"] * (source.prompt_column == "instruction"))
        own = {each.name for each in self._own}
        return {
            _plain(name): value
            for name, value in (row.items() if source.has_pairs else ())
            if _plain(name) in wanted and name not in own and not is_empty(value)
        }

    def record(self, row: object, number: int) -> Record:
        try:
            return self._of_row(self._checked(row, number), number)
        except _Broken as error:
            return Record(broken=str(error))

    def _checked(self, row: object, number: int) -> Mapping[str, object] | str:
        if isinstance(row, str) and not self.source.keeps_whole:
            return row
        if not isinstance(row, Mapping):
            raise _Broken(f"{self.place(number)}: expected an object, not {type(row).__name__}.")
        if not self.columns:
            # Nested and null fields are rivals, or an id beside a list of messages would pass for the text.
            textual = [name for name, value in row.items() if not isinstance(value, int | float)]
            self.choose(list(row), textual, self.place(number))
        chosen = self.columns[0].name
        if self._is_the_only_text and any(
            name != chosen and isinstance(value, _MORE_THAN_A_NUMBER) and not self._holds_labels(name)
            for name, value in row.items()
        ):
            raise BLTError(_unclear(self.place(number), {chosen: None, **row}))
        if self._is_named and any(name in row and name != chosen for name in _TEXT_NAMES):
            raise BLTError(_unclear(self.place(number), {chosen: None, **row}))
        for name, _ in self._own:
            if name not in row and not self._may_lack(name):
                raise _Broken(f"{self.place(number)}: the field {name!r} is missing.")
        return row

    def of_cells(self, cells: Sequence[object], number: int) -> Record:
        """There is one for each of `columns`."""
        return self._of_row({each.name: cell for each, cell in zip(self.columns, cells, strict=True)}, number)

    def _of_row(self, row: Mapping[str, object] | str, number: int) -> Record:
        own, beside = ([Column("")], {}) if isinstance(row, str) else (self._own, self._beside(row))
        try:
            cells = [row] if isinstance(row, str) else [_within(row.get(name), inner) for name, inner in own]
            if self.source.messages_column:
                record = self._conversation(_listed(cells[0], str(own[0])), beside)
            elif self.source.label_column:
                record = self._labelled(*cells)
            else:
                record = self._text_or_pair(map(self._bytes, cells, own), beside)
        except _Broken as error:
            return Record(broken=f"{self.place(number)}: {error}")
        except BLTError as error:  # A bad message, which still shows that this is a conversation.
            return Record(broken=f"{self.place(number)}: {error}", messages=())
        self._check_nothing_is_lost(record, beside, number)
        texts = record.chunks or (each.content.encode() for each in record.messages or ())
        if sum(map(len, texts)) > self.source.max_record_bytes:
            return Record(broken=over_the_limit(self.place(number), self.source))
        return record._replace(place=number)

    def _check_nothing_is_lost(self, record: Record, beside: Collection[str], number: int) -> None:
        for name in beside:
            if not (self.source.is_chat and name in (*_SYSTEM, _HISTORY)):
                remedy = "data=alpaca takes it too" if name == "input" else "data.chat=true takes it too"
                remedy = "It is not supported" if name in _UNSUPPORTED else remedy
                self.findings.doubt(
                    self.source,
                    name,
                    f"{self.place(number)}: the column {name!r} would be left out. {remedy}.",
                )
        name = self._own[0].name if self._is_the_only_text else ""
        if _plain(name) in CONVERSATION_COLUMNS and b"".join(record.chunks).lstrip().startswith(b"["):
            fact = f"{self.place(number)}: a list of messages would be trained on as plain text."
            self.findings.doubt(self.source, "messages", f"{fact} Set data.messages_column={name}.")

    def _conversation(self, items: list[Any], beside: Mapping[str, Any]) -> Record:
        if items and not any(isinstance(each, Mapping) for each in items):
            raise _Broken(
                f"{str(self._own[0])!r} must hold a list of objects, each with a role and a content."
            )
        messages = messages_of(items, self.source.as_before)
        earlier = messages_of(
            [each for turn in _listed(beside.get(_HISTORY), _HISTORY) for each in _exchange(turn)]
        )
        system = next((beside[name] for name in _SYSTEM if beside.get(name)), None)
        if system and messages and messages[0].role != "system":
            messages[:0] = messages_of([{"role": "system", "content": system}])
        first = int(bool(messages) and messages[0].role == "system")
        return Record(messages=[*messages[:first], *earlier, *messages[first:]])

    def _labelled(self, text: object, label: object = None) -> Record:
        """Where labels are not read, words have empty ones."""
        source, bytes_of = self.source, partial(self._bytes, column=self._own[0] if self._own else Column(""))
        unit: LabelUnit = "text"
        try:
            if not source.reads_labels:
                if not (source.tagged and isinstance(words := labels.listed(text), list)):
                    return Record((bytes_of(text),))
                document, unit = labels.of_words([*map(bytes_of, words)], [""] * len(words)), "word"
            elif source.tagged:
                document, unit = labels.tagged(text, label, bytes_of)
            else:
                document = labels.of_words([bytes_of(text)], [labels.name_of(label)])
        except BLTError as error:
            raise _Broken(str(error)) from None
        return Record((bytes(document.data),), labelled=document, unit=unit)

    def _text_or_pair(self, texts: Iterator[bytes], beside: Mapping[str, Any]) -> Record:
        prompt = b"".join(
            fixed.encode() + (next(texts) if name else b"") for fixed, name in self._prompt_parts
        )
        response = next(texts)
        if not self.source.is_chat:
            return Record((prompt + response,), len(prompt))
        # An empty column would leave the template's blank lines at either end.
        turns = (prompt.strip() if self.source.prompt_template else prompt, response)
        return self._conversation(
            _exchange([each.decode(errors="surrogateescape") for each in turns]), beside
        )

    def _bytes(self, cell: object, column: Column, is_item: bool = False) -> bytes:
        if isinstance(cell, str):
            try:
                return cell.encode()
            except UnicodeEncodeError:
                raise _Broken("the text holds half of a surrogate pair, or is not validly encoded.") from None
        # As it would stand in a CSV file. A list of numbers is more likely one of token ids.
        if isinstance(cell, int | float) and not (is_item or self.source.as_before):
            return b"" if is_empty(cell) else json.dumps(cell).encode()
        if self.source.prompt_template and type(cell) in (int, float):
            return str(cell).encode()
        if isinstance(cell, bytes) or cell is None:
            return cell or b""
        if isinstance(cell, list):
            items = [self._bytes(item, column, is_item=True) for item in cell]
            return self._join.join(items) if any(items) else b""
        if isinstance(cell, dict):
            raise _Broken(
                f"{str(column)!r} holds objects with the fields {listing(cell)}. Name one, as in "
                f"data.column={column}.FIELD; or if each object is a document, set data.rows={column}."
                + _hint_at_conversations([column.name])
            )
        raise _Broken(f"expected text in {str(column)!r}, not the {type(cell).__name__} {cell!r:.40}.")


def _plain(name: str) -> str:
    return name.strip().casefold()


def _listed(cell: object, name: str) -> list[Any]:
    try:
        items = json.loads(cell) if isinstance(cell, str) and cell else cell or []  # As in a CSV file.
    except (ValueError, RecursionError):
        raise _Broken(f"{name!r} holds text that is not a JSON list of messages.") from None
    if not isinstance(items, list):
        raise _Broken(f"{name!r} must hold a list of objects, each with a role and a content.")
    return items


def _exchange(turn: object) -> list[Any]:
    """An item of a history is a question with its answer, or a message."""
    if isinstance(turn, list) and len(turn) == 2:
        return [{"role": "user", "content": turn[0]}, {"role": "assistant", "content": turn[1]}]
    return [turn]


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
