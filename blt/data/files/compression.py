"""Opens compressed files so that damage is an error.

The libraries' own readers take a damaged later stream for trailing junk (bz2, xz), or a cut file for a
shorter one (zstd), and end without a word.
"""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, cast

import zstandard

ARCHIVE_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError)

_MOST_AT_ONCE = 2**20


class _Zstd:
    """With the interface of the standard library's decompressors."""

    def __init__(self) -> None:
        self.frame = zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
        self.unread = memoryview(b"")

    def decompress(self, data: bytes, _: int) -> bytes:
        # It takes no limit on its output, so small inputs must bound that.
        unread = memoryview(data) if data else self.unread
        self.unread = unread[2048:]
        return self.frame.decompress(unread[:2048])

    @property
    def needs_input(self) -> bool:
        return not self.unread

    @property
    def eof(self) -> bool:
        return self.frame.eof

    @property
    def unused_data(self) -> bytes:
        return self.frame.unused_data + self.unread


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
