"""FASTA and FASTQ, through dnaio. Each sequence is a document, without its header, line ends and qualities."""

import io
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import dnaio

from blt.data.files.opened import DataFile
from blt.data.records import Record
from blt.errors import BLTError, first_line, require


def read_fasta(file: DataFile) -> Iterator[Record]:
    return _records(file, dnaio.FastaReader, "FASTA")


def read_fastq(file: DataFile) -> Iterator[Record]:
    return _records(file, dnaio.FastqReader, "FASTQ")


def _records(file: DataFile, reader: Any, name: str) -> Iterator[Record]:
    with file.text() as text:
        try:
            for record in reader(io.BufferedReader(_CleanLines(file, text))):
                sequence = "".join(record.sequence.split())
                require(
                    ">" not in sequence,
                    f"{file.path}: the sequence {record.name!r:.60} holds a header. Files were joined without a line end.",
                )
                yield Record((sequence.encode(),))
        except dnaio.FileFormatError as error:
            raise BLTError(
                f"{file.path} is cut short, or is not {name}. {first_line(error)}\nFor plain text, set data.format=text."
            ) from None


class _CleanLines(io.RawIOBase):
    """dnaio takes ASCII with no byte order mark, comments or blank last lines. Only a header may hold more."""

    def __init__(self, file: DataFile, text: IO[str]) -> None:
        self.lines, self.ready = self._lines(file, text), memoryview(b"")

    def _lines(self, file: DataFile, text: IO[str]) -> Iterator[bytes]:
        blanks, is_quality = b"", False
        # A whole chromosome may stand on one line.
        while line := file.read(text.readline, -1):
            file.line, line = file.line + 1, line.strip()
            require(
                line.isascii() or line[0] in ">@;#",
                f"{file.place}: a sequence holds a character that is not ASCII.",
            )
            if line[:1] == ";" and not is_quality:
                continue
            if line or is_quality:
                yield blanks + line.encode("ascii", "replace") + b"\n"
            blanks = b"" if line or is_quality else blanks + b"\n"
            is_quality = line[:1] == "+" and not is_quality

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.ready = self.ready or memoryview(b"".join(islice(self.lines, 1024)))
        count = min(len(buffer), len(self.ready))
        buffer[:count], self.ready = self.ready[:count], self.ready[count:]
        return count
