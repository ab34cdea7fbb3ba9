"""A file as it is being read: decompressed so that damage is an error, and with the place that its errors name.

The libraries' own readers take a damaged later stream for trailing junk (bz2, xz), or a cut file for a
shorter one (zstd), and end without a word.
"""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any, cast

from backports import zstd

from blt.data.config import Source
from blt.data.records import Findings, RowReader, over_the_limit
from blt.errors import BLTError, first_line, require

ARCHIVE_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_MOST_AT_ONCE = 2**20
CHUNK = 2**20
_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1"


class _Streams(io.RawIOBase):
    """Compressed streams end to end, of which each must be whole."""

    def __init__(self, path: Path, new_decompressor: Callable[[], Any], padding: bytes = b"") -> None:
        self.file, self.ready = path.open("rb"), memoryview(b"")
        self.chunks = self._chunks(new_decompressor, padding)

    def _chunks(self, new_decompressor: Callable[[], Any], padding: bytes) -> Iterator[bytes]:
        data = b""
        while data := data or self.file.read(2**16):
            if not (data := data.lstrip(padding)):
                continue
            stream = new_decompressor()
            while not stream.eof:
                if stream.needs_input and not (data := data or self.file.read(2**16)):
                    raise EOFError("the file ends in the middle of a compressed stream")
                if chunk := stream.decompress(data, _MOST_AT_ONCE):
                    yield chunk
                data = b""
            data = stream.unused_data

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self.ready = self.ready or memoryview(next(self.chunks, b""))
        count = min(len(buffer), len(self.ready))
        buffer[:count], self.ready = self.ready[:count], self.ready[count:]
        return count

    def close(self) -> None:
        self.file.close()
        super().close()


# `zstd --long=31` writes windows of 2 GiB, which the default limit would refuse.
_Zstd = partial(zstd.ZstdDecompressor, options={zstd.DecompressionParameter.window_log_max: 31})
_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": lambda path: io.BufferedReader(_Streams(path, bz2.BZ2Decompressor)),
    ".xz": lambda path: io.BufferedReader(_Streams(path, lzma.LZMADecompressor, padding=b"\0")),
    ".zst": lambda path: io.BufferedReader(_Streams(path, _Zstd)),
    ".zstd": lambda path: io.BufferedReader(_Streams(path, _Zstd)),
}


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in _OPENERS


def open_decompressed(path: Path) -> IO[bytes]:
    if not is_compressed(path):
        return path.open("rb", buffering=2**20)
    with path.open("rb") as file:
        if not file.read(1).strip(b"\0"):
            raise EOFError("it does not begin as a compressed file does")
    return cast(IO[bytes], _OPENERS[path.suffix.lower()](path))


def content_suffix(path: Path) -> str:
    """`.jsonl` for both a.jsonl and a.JSONL.gz."""
    return (path.with_suffix("") if is_compressed(path) else path).suffix.lower()


class DataFile:
    def __init__(self, path: Path, source: Source, findings: Findings) -> None:
        self.path, self.source, self.findings = path, source, findings
        self.line = 0

    @property
    def place(self) -> str:
        return f"{self.path}, line {self.line}"

    def rows(self, unit: str = "line") -> RowReader:
        return RowReader(self.source, str(self.path), unit, self.findings)

    def warn(self, kind: str, message: str) -> None:
        self.findings.warnings.setdefault(kind, message)

    def doubt(self, kind: str, message: str) -> None:
        self.findings.doubt(self.source, kind, message)

    @contextmanager
    def stream(self) -> Iterator[IO[bytes]]:
        require(
            self.path.stat().st_size > 1024 or not self.path.read_bytes().startswith(_LFS_POINTER),
            f"{self.path} is a Git LFS pointer, and not the data that it stands for. "
            "Fetch that with `git lfs pull`, or leave it out with data.exclude.",
        )
        try:
            stays_packed = self.source.format == "raw" and self.source.as_before
            stream = self.path.open("rb") if stays_packed else open_decompressed(self.path)
        except EOFError as error:
            raise self._damaged(error) from None
        with stream:
            yield stream

    @contextmanager
    def text(self, default_encoding: str = "utf-8-sig") -> Iterator[IO[str]]:
        """Lines end at LF, CRLF or CR, and stay as they are."""
        # A byte that is out of place then breaks only the record whose text holds it.
        errors = "surrogateescape" if self.source.skip_broken else "strict"
        with self.stream() as stream:
            yield io.TextIOWrapper(stream, self.source.encoding or default_encoding, errors, newline="")

    def read(self, read: Callable[[int], str], size: int) -> str:
        try:
            return read(size)
        except UnicodeError as error:
            # Decoding runs a buffer ahead of the lines handed out.
            ahead = error.object[: error.start].count(b"\n") if isinstance(error, UnicodeDecodeError) else 0
            place = f"{self.path}, line {self.line + ahead + 1}"
            if getattr(error, "reason", "") in ("unexpected end of data", "truncated data"):
                raise BLTError(f"{place}: the file is cut short, in the middle of a character.") from None
            raise BLTError(
                f"{place}: not valid {self.source.encoding or 'UTF-8'}. "
                "Set data.encoding, for example to utf-16 or cp1252."
            ) from None
        except ARCHIVE_ERRORS as error:
            raise self._damaged(error) from None

    def _damaged(self, error: BaseException) -> BLTError:
        return BLTError(f"{self.path} is truncated or damaged after line {self.line}: {first_line(error)}")

    def lines(self, text: IO[str], may_skip: bool = False) -> Iterator[str]:
        """With `may_skip`, a line over the limit comes as an empty string, and is not an error."""
        limit = self.source.max_record_bytes
        while line := self.read(text.readline, limit + 1):
            self.line += 1
            if len(line) > limit:
                require(may_skip, over_the_limit(self.place, self.source))
                yield ""
                while line[-1:] not in "\r\n":
                    line = self.read(text.readline, CHUNK)
            elif self.line > self.source.skip_lines:
                yield line
