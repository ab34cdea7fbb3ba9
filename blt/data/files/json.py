"""JSON, a value on each line or one large value. Either is read piece by piece, so its size does not matter."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any

from blt.data.files import opened
from blt.data.files.opened import DataFile
from blt.data.records import Record, listing, over_the_limit
from blt.errors import BLTError, require

_NOT_BLANK = re.compile(r"\S")


def json_lines(file: DataFile, remedy: str) -> Iterator[Any]:
    """Each line's value, or the BLTError that says why it has none."""
    with file.text() as text:
        for line in file.lines(text, may_skip=True):
            if not line:
                yield BLTError(over_the_limit(file.place, file.source))
            elif not line.isspace():
                try:
                    yield json.loads(line)
                except (ValueError, RecursionError) as error:
                    spans = f" If its values span lines, {remedy}." * (line.strip() in ("{", "["))
                    cut = " The file is cut short." * (file.line > 1 and line[-1] not in "\r\n}")
                    yield BLTError(_not_json(file, error, line) + (spans or cut))


def read_json_lines(file: DataFile) -> Iterator[Record]:
    rows, keys = file.rows(), _keys(file)
    for value in json_lines(file, "set data.format=json"):
        try:
            found = (
                list(_rows_under(file, value, keys)) if keys and not isinstance(value, BLTError) else [value]
            )
        except BLTError as error:
            found = [error]
        for row in found:
            yield Record(broken=str(row)) if isinstance(row, BLTError) else rows.record(row, file.line)


def read_json_items(file: DataFile) -> Iterator[Record]:
    """An array's items, or values one after another."""
    rows, keys = file.rows(), _keys(file)
    with file.text() as text:
        parser = _Parser(file, text)
        is_array = parser.peek() == "["
        while parser.peek():
            for line, row in parser.rows(keys):
                try:
                    yield rows.record(row, line)
                except BLTError as error:
                    raise BLTError(f"{error}{_wrapping_hint(row)}") from None
                if not (is_array or keys) and (
                    hint := _wrapping_hint(row, [each.name for each in rows.columns])
                ):
                    file.doubt("wrapped", f"{file.path}: a list would be joined into one document.{hint}")
            require(
                not (is_array and parser.peek()), f"{file.place}: not valid JSON: more follows the array."
            )


def _keys(file: DataFile) -> list[str]:
    return file.source.rows.split(".") if file.source.rows else []


def _rows_under(file: DataFile, value: Any, keys: Sequence[str]) -> Iterator[Any]:
    for item in value if isinstance(value, list) else [value]:
        if not keys:
            yield item
        elif isinstance(item, dict) and keys[0] in item:
            yield from _rows_under(file, item[keys[0]], keys[1:])
        else:
            raise _no_key(file, keys[0], list(item) if isinstance(item, dict) else [])


def _no_key(file: DataFile, key: str, names: list[str]) -> BLTError:
    return BLTError(
        f"{file.place}: data.rows names {key!r}, and the keys here are: {listing(names) or 'none'}."
    )


def _wrapping_hint(row: Any, keys: Sequence[str] = ()) -> str:
    lists = [key for key in keys or row if isinstance(row.get(key), list)] if isinstance(row, dict) else []
    return f" If each item of {lists[0]!r:.60} is a document, set data.rows to that key." if lists else ""


def _not_json(file: DataFile, error: Exception, text: str) -> str:
    hint = " If the file is UTF-16, set data.encoding." if "\0" in text[:100] else ""
    return f"{file.place}: not valid JSON: {getattr(error, 'msg', error)}.{hint}"


class _Parser:
    """Walks down to the rows, and leaves each of them to the standard library."""

    def __init__(self, file: DataFile, text: IO[str]) -> None:
        self.file, self.text, self.decoder = file, text, json.JSONDecoder()
        self.buffer, self.at, file.line = "", 0, 1

    def rows(self, keys: Sequence[str]) -> Iterator[tuple[int, Any]]:
        """Those of the value that comes next, each after its line."""
        for _ in self._members("]") if self.peek() == "[" else [None]:
            if not keys:
                self.peek()
                yield self.file.line, self._value()
                continue
            if self.peek() != "{":
                self._value()  # It may be no JSON at all.
                raise _no_key(self.file, keys[0], [])
            names = []
            for _ in self._members("}"):
                names.append(self._value())
                self._take(":")
                if names[-1] == keys[0]:
                    yield from self.rows(keys[1:])
                else:
                    for _ in self.rows(()):
                        pass
            if keys[0] not in names:
                raise _no_key(self.file, keys[0], names)

    def peek(self) -> str:
        while not (found := _NOT_BLANK.search(self.buffer, self.at)):
            self._advance(len(self.buffer))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def _members(self, closing: str) -> Iterator[None]:
        """Pauses before each member of an array or object."""
        self._advance(self.at + 1)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self._take(",")
        self._advance(self.at + 1)

    def _take(self, mark: str) -> None:
        if self.peek() != mark:
            raise BLTError(f"{self.file.place}: not valid JSON: expected {mark!r} or a closing bracket.")
        self._advance(self.at + 1)

    def _value(self) -> Any:
        file = self.file
        self.peek()
        while True:
            try:
                value, stop = self.decoder.raw_decode(self.buffer, self.at)
            except (ValueError, RecursionError) as error:
                cut_off = isinstance(error, json.JSONDecodeError) and (
                    error.msg.startswith("Unterminated") or error.pos > len(self.buffer) - 16
                )
                require(
                    not cut_off or len(self.buffer) - self.at <= file.source.max_record_bytes,
                    f"{over_the_limit(file.place, file.source)} If it holds many records, name their key with data.rows.",
                )
                lines = self.buffer.count("\n", self.at, getattr(error, "pos", self.at))
                if cut_off and self._read_more():
                    continue
                file.line += lines
                raise BLTError(_not_json(file, error, self.buffer)) from None
            # A number may go on in the next chunk.
            if stop > len(self.buffer) - 3 and isinstance(value, int | float):
                length = stop - self.at
                if self._read_more():
                    continue
                stop = length
            self._advance(stop)
            return value

    def _read_more(self) -> bool:
        chunk = self.file.read(self.text.read, max(opened.CHUNK, len(self.buffer) - self.at))
        self.buffer, self.at = self.buffer[self.at :] + chunk, 0
        return bool(chunk)

    def _advance(self, to: int) -> None:
        self.file.line += self.buffer.count("\n", self.at, to)
        self.at = to
