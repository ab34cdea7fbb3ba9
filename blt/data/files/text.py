"""Plain text: whole, or split at lines, paragraphs or a marker. Latin-1 both ways leaves every byte as it is."""

import re
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import IO

from blt.data.files import opened
from blt.data.files.opened import DataFile
from blt.data.records import Record, over_the_limit
from blt.errors import BLTError, require

_LINE_END = rb"(?:\r\n?+|\n)"


def read_plain(file: DataFile) -> Iterator[Record]:
    source = file.source
    require(
        not source.skip_lines or source.documents != "file",
        "data.skip_lines needs a table, or data.documents=line or paragraph.",
    )
    with file.text("latin-1") as text:
        if source.documents != "file":
            yield from _at_lines(file, text)
        elif source.separator:
            yield from _at_marker(file, _chunks(file, text), source.separator)
        else:
            yield Record(_chunks(file, text))


def _stored(file: DataFile, text: str) -> bytes:
    is_utf_16 = file.line < 2 and text.startswith(("\xff\xfe", "\xfe\xff"))
    if (is_utf_16 or "\0" in text) and file.source.format == "auto":
        file.doubt(
            "binary",
            f"{file.path} is not UTF-8 text. For UTF-16 set data.encoding=utf-16, to leave it out data.exclude, "
            "or if its bytes are meant data.format=raw.",
        )
    return text.encode("utf-8" if file.source.encoding else "latin-1", "surrogateescape")


def _chunks(file: DataFile, text: IO[str]) -> Iterator[bytes]:
    while chunk := file.read(text.read, opened.CHUNK):
        yield _stored(file, chunk)
        file.line += chunk.count("\n")


def _at_lines(file: DataFile, text: IO[str]) -> Iterator[Record]:
    """Line ends and blank lines stay with the document before them, so no byte is dropped."""
    by_line = file.source.documents == "line"
    document, has_text, after_blank = bytearray(), False, False
    for line in file.lines(text):
        data = _stored(file, line)
        blank = data.isspace()
        if has_text and not blank and (by_line or after_blank):
            yield Record((bytes(document),))
            document.clear()
        document += data
        has_text, after_blank = has_text or not blank, blank
        _check_size(file, document)
    yield Record((bytes(document),))


def _at_marker(file: DataFile, chunks: Iterator[bytes], marker: str) -> Iterator[Record]:
    """The marker is dropped, with a line end that follows it."""
    lines = marker.encode(errors="surrogateescape").split(b"\n")
    pattern = re.compile(_LINE_END.join(map(re.escape, lines)) + (_LINE_END + b"?") * bool(lines[-1]))
    rest, has_marker, has_ended = b"", False, False
    while not has_ended:
        rest += (chunk := next(chunks, b""))
        start, has_ended = 0, not chunk
        for found in pattern.finditer(rest):
            if found.end() > len(rest) - 2 and not has_ended:
                break  # Its line end may be yet to come.
            document, start, has_marker = rest[start : found.start()], found.end(), True
            _check_size(file, document)
            yield Record((document,)) if document.removeprefix(BOM_UTF8).strip() else Record()
        rest = rest[start:]
        _check_size(file, rest)
    if not has_marker:
        hint = " A line end must be a real one, as in the shell's $'\\n'." if "\\n" in marker else ""
        file.warn("marker", f"{file.path} does not hold data.separator, so it is one document.{hint}")
    if rest.strip():
        yield Record((rest,))


def _check_size(file: DataFile, document: bytes | bytearray) -> None:
    if len(document) > file.source.max_record_bytes:
        raise BLTError(over_the_limit(file.place, file.source))
