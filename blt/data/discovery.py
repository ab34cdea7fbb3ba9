"""Finds the files that a path names, and opens them."""

import bz2
import glob
import gzip
import io
import lzma
import os
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import zstandard

from blt.errors import require

_NOT_LIBRARY_CODE = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings"}
ARCHIVE_ERRORS = (EOFError, OSError, zlib.error, lzma.LZMAError, zstandard.ZstdError)


def find_files(path: str | None) -> list[Path]:
    """The files of a file, folder or glob, sorted. With no path, the standard library's source."""
    if path is None:
        root = Path(sysconfig.get_path("stdlib"))
        return sorted(file for file in _walk(root, _NOT_LIBRARY_CODE) if file.suffix == ".py")
    named = Path(path).expanduser()
    # Path.glob takes no absolute patterns.
    matches = [named] if named.exists() else [Path(m) for m in glob.glob(str(named), recursive=True)]  # noqa: PTH207
    require(matches, f"No such file or folder: {path}")
    files = {file.absolute() for match in matches for file in (_walk(match) if match.is_dir() else [match])}
    require(files, f"There are no files in {path}")
    for file in files:
        require(file.is_file(), f"{file} is not a regular file: is it a pipe, or a broken link?")
    return sorted(files)


def _walk(folder: Path, leave_out: set[str] | None = None) -> Iterator[Path]:
    """Hidden files and folders, such as .git, are not data."""

    def fail(error: OSError) -> None:
        raise error

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if name[0] != "." and name not in (leave_out or ()))
        yield from (Path(parent, name) for name in names if name[0] != ".")


def file_identity(file: Path) -> tuple[str, int, int, int]:
    """Changes whenever the content does: unlike mtime, ctime cannot be set back."""
    status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns


class _ZstdReader(io.RawIOBase):
    """zstandard's own reader takes a truncated file for a shorter one."""

    def __init__(self, path: Path) -> None:
        self.file = path.open("rb")
        self.frame: Any = None
        self.unread, self.ready = b"", memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self.ready:
            # Small reads bound what one of them can expand to.
            if not (compressed := self.unread or self.file.read(2048)):
                if self.frame is not None:
                    raise EOFError("the file ends in the middle of a zstd frame")
                return 0
            self.frame = self.frame or zstandard.ZstdDecompressor(max_window_size=2**31).decompressobj()
            self.ready, self.unread = memoryview(self.frame.decompress(compressed)), b""
            if self.frame.eof:
                self.unread, self.frame = self.frame.unused_data, None
        count = min(len(buffer), len(self.ready))
        buffer[:count], self.ready = self.ready[:count], self.ready[count:]
        return count

    def close(self) -> None:
        self.file.close()
        super().close()


_OPENERS: dict[str, Any] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: io.BufferedReader(_ZstdReader(path)),
    ".zstd": lambda path: io.BufferedReader(_ZstdReader(path)),
}


def open_decompressed(path: Path) -> IO[bytes]:
    opener = _OPENERS.get(path.suffix.lower())
    return cast(IO[bytes], opener(path)) if opener else path.open("rb", buffering=2**20)


def content_suffix(path: Path) -> str:
    """`.jsonl` for both a.jsonl and a.JSONL.gz."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()
