"""Reads one local file as documents.

Text, JSON and CSV go through the standard library, because `datasets` rewrites line ends, dates and
cells such as 007 on the way.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from blt.data.config import Source
from blt.data.discovery import ARCHIVE_ERRORS, content_suffix, open_decompressed
from blt.data.records import Record, RowReader, choose_columns, too_large
from blt.errors import BLTError, first_line, require

CHUNK = 2**20
_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
_CONTAINERS = {".zip", ".tar", ".tgz", ".7z", ".xlsx", ".xls", ".docx", ".pdf"}
_CSV_HINT = (
    "Set data.delimiter if it is another character, or data.skip_lines if a title precedes the header."
)
_HEADER = re.compile(r"[;|\t]|(^|,)(text|content)($|,)", re.IGNORECASE)
_NOT_BLANK = re.compile(r"\S")


def read_file(path: Path, source: Source) -> Iterator[Record]:
    """The file's documents. Use up each one's chunks before asking for the next."""
    return _File(path, source).records()


def read_json_lines(path: Path) -> Iterator[tuple[str, Any]]:
    """Each line's value, after its place for messages."""
    file = _File(path, Source())
    with open_decompressed(path) as stream:
        yield from ((file.place, value) for value in file.json_values(stream))


def read_cells(path: Path, source: Source) -> Iterator[tuple[str, list[str]]]:
    """Each row's cells, after its place for messages."""
    file = _File(path, source)
    with open_decompressed(path) as stream:
        yield from ((file.place, cells) for cells in file.cells(stream, source.delimiter or ","))


class _File:
    def __init__(self, path: Path, source: Source) -> None:
        self.path, self.source = path, source
        self.line = 0

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    def records(self) -> Iterator[Record]:
        source, suffix = self.source, content_suffix(self.path)
        form = _FORMATS.get(suffix, "text") if source.format == "auto" else source.format
        require(
            source.format != "auto" or suffix not in _CONTAINERS,
            f"{self.path} is a {suffix} file. Extract its text, or set data.format=raw to train on its bytes.",
        )
        if form in ("text", "raw"):
            require(not source.has_pairs, f"{self.path} is read as plain text, which has no prompt column.")
            require(
                not source.column or source.format != "auto" or suffix in (".txt", ".md"),
                f"{self.path} would be read as plain text, which has no column. Set data.format.",
            )
        else:
            require(
                source.documents == "file",
                f"data.documents={source.documents} splits text files, but {self.path} is read as {form}.",
            )
        if form in ("parquet", "arrow"):
            from blt.data.tables import read_table

            yield from read_table(self.path, form, source)
            return
        readers: dict[str, Callable[[IO[bytes]], Iterator[Record]]] = {
            "raw": self._whole,
            "text": self._whole if source.documents == "file" else self._split,
            "jsonl": self._json_lines,
            "json": self._json,
            "csv": partial(self._delimited, ","),
            "tsv": partial(self._delimited, "\t"),
        }
        with self.path.open("rb") if form == "raw" else open_decompressed(self.path) as stream:
            yield from readers[form](stream)

    def _read(self, read: Callable[[int], str], size: int) -> str:
        try:
            return read(size)
        except UnicodeError as error:
            # Decoding runs a buffer ahead of the lines handed out.
            ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
            raise BLTError(
                f"{self.path}, line {self.line + ahead + 1}: not valid {self.source.encoding or 'UTF-8'}. "
                "Set data.encoding, for example to utf-16 or cp1252."
            ) from None
        except ARCHIVE_ERRORS as error:
            raise BLTError(
                f"{self.path} is truncated or damaged after line {self.line}: {first_line(error)}"
            ) from None

    def _decoded(self, stream: IO[bytes]) -> IO[str]:
        return io.TextIOWrapper(stream, self.source.encoding or "utf-8-sig", newline="")

    def _lines(self, text: IO[str]) -> Iterator[str]:
        limit = self.source.max_record_bytes
        while line := self._read(text.readline, limit + 1):
            self.line += 1
            if len(line) > limit:
                raise too_large(self.place, self.source)
            if self.line > self.source.skip_lines:
                yield line

    def _plain(self, stream: IO[bytes]) -> tuple[IO[str], str]:
        """Plain text, and the encoding to store it in. Latin-1 both ways leaves every byte as it is."""
        text = io.TextIOWrapper(stream, self.source.encoding or "latin-1", newline="\n")
        return text, "utf-8" if self.source.encoding else "latin-1"

    def _whole(self, stream: IO[bytes]) -> Iterator[Record]:
        require(
            not self.source.skip_lines, "data.skip_lines needs a table, or data.documents=line or paragraph."
        )
        text, stored_as = self._plain(stream)

        def chunks() -> Iterator[bytes]:
            while chunk := self._read(text.read, CHUNK):
                self.line += chunk.count("\n")
                yield chunk.encode(stored_as)

        yield Record(chunks())

    def _split(self, stream: IO[bytes]) -> Iterator[Record]:
        """Line ends and blank lines stay with the document before them, so no byte is dropped."""
        text, stored_as = self._plain(stream)
        by_line = self.source.documents == "line"
        document, has_text, after_blank = bytearray(), False, False
        for line in self._lines(text):
            data = line.encode(stored_as)
            blank = data.isspace()
            if has_text and not blank and (by_line or after_blank):
                yield Record((bytes(document),))
                document.clear()
            document += data
            has_text, after_blank = has_text or not blank, blank
            if len(document) > self.source.max_record_bytes:
                raise too_large(self.place, self.source)
        yield Record((bytes(document),))

    def _json_lines(self, stream: IO[bytes]) -> Iterator[Record]:
        rows = RowReader(self.source, str(self.path), "line")
        return (rows.record(value, self.line) for value in self.json_values(stream))

    def json_values(self, stream: IO[bytes]) -> Iterator[Any]:
        for line in self._lines(self._decoded(stream)):
            if line.isspace():
                continue
            try:
                yield json.loads(line)
            except (ValueError, RecursionError) as error:
                raise self._bad_json(error, line) from None

    def _json(self, stream: IO[bytes]) -> Iterator[Record]:
        """An array, item by item so that its size does not matter; or objects one after another."""
        text, decoder = self._decoded(stream), json.JSONDecoder()
        rows = RowReader(self.source, str(self.path), "line")
        buffer, at, self.line = "", 0, 1

        def more() -> bool:
            nonlocal buffer, at
            chunk = self._read(text.read, max(CHUNK, len(buffer) - at))
            buffer, at = buffer[at:] + chunk, 0
            return bool(chunk)

        def advance(to: int) -> None:
            nonlocal at
            self.line += buffer.count("\n", at, to)
            at = to

        def peek() -> str:
            while not (found := _NOT_BLANK.search(buffer, at)):
                advance(len(buffer))
                if not more():
                    return ""
            advance(found.start())
            return found[0]

        def item() -> Record:
            while True:
                try:
                    row, stop = decoder.raw_decode(buffer, at)
                    break
                except (ValueError, RecursionError) as error:
                    cut_off = isinstance(error, json.JSONDecodeError) and (
                        error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
                    )
                    if cut_off and len(buffer) - at > self.source.max_record_bytes:
                        raise too_large(self.place, self.source) from None
                    lines = buffer.count("\n", at, getattr(error, "pos", at))
                    if not (cut_off and more()):
                        self.line += lines
                        raise self._bad_json(error, buffer) from None
            record = rows.record(row, self.line)
            advance(stop)
            return record

        if peek() != "[":
            while peek():
                yield item()
            return
        advance(at + 1)
        while peek() != "]":
            yield item()
            require(
                peek() in (",", "]"), f"{self.place}: not valid JSON: expected a comma or a closing bracket."
            )
            if peek() == ",":
                advance(at + 1)
        advance(at + 1)
        require(not peek(), f"{self.place}: not valid JSON: more follows the array.")

    def _bad_json(self, error: Exception, text: str) -> BLTError:
        hint = " If the file is UTF-16, set data.encoding." if "\0" in text[:100] else ""
        return BLTError(f"{self.place}: not valid JSON: {getattr(error, 'msg', error)}.{hint}")

    def _delimited(self, delimiter: str, stream: IO[bytes]) -> Iterator[Record]:
        source, delimiter = self.source, self.source.delimiter or delimiter
        rows = self.cells(stream, delimiter)
        if (header := next(rows, None)) is None:
            return
        place, first = self.place, list(islice(rows, 1))
        # A lone cell may also be a title, or a header with another delimiter.
        lone = len(header) == 1 and header[0].isidentifier() and not (first and _HEADER.search(first[0][0]))
        try:
            columns = choose_columns(header, header if lone else [], source, place)
        except BLTError as error:
            raise BLTError(f"{error}\n{_CSV_HINT}") from None
        indices = [header.index(column) for column in columns]
        reader = RowReader(source, str(self.path), "line")
        for cells in chain(first, rows):
            if len(cells) < len(header) or any(cells[len(header) :]):
                raise BLTError(
                    f"{self.place}: {len(cells)} cells, but the header has {len(header)}. "
                    f"A cell that holds {delimiter!r} needs quotes.\n{_CSV_HINT}"
                )
            yield reader.of_cells([cells[index] for index in indices], self.line)

    def cells(self, stream: IO[bytes], delimiter: str) -> Iterator[list[str]]:
        """The rows that are not blank."""
        quoting: Any = csv.QUOTE_MINIMAL if self.source.quoted else csv.QUOTE_NONE
        rows = csv.reader(
            self._lines(self._decoded(stream)), delimiter=delimiter, quoting=quoting, strict=True
        )
        previous_limit = csv.field_size_limit(self.source.max_record_bytes)
        try:
            yield from (row for row in rows if "".join(row).strip())
        except csv.Error as error:
            if "field limit" in str(error):
                raise too_large(self.place, self.source) from None
            raise BLTError(
                f"{self.place}: broken quoting: {error}. If quotes are plain text here, set data.quoted=false."
                f"\n{_CSV_HINT}"
            ) from None
        finally:
            csv.field_size_limit(previous_limit)
