"""The checksum of a weights file stands in its own header, so that the two are replaced as one."""

import re
import zipfile
import zlib
from functools import lru_cache
from pathlib import Path
from typing import IO

from blt.errors import BLTError

# For a safetensors header. The checksum is of the file while these zeros stand in its place.
BLANK = {"crc32": "00000000"}
_FIELD = re.compile(rb'"__metadata__":\{[^{}]*"crc32":"(.{8})"', re.DOTALL)


def _sums(stream: IO[bytes]) -> tuple[int, bytes, bytes] | None:
    """Where the checksum stands, what it is, and what it should be."""
    start = stream.read(256)
    if not (field := _FIELD.search(start)):
        return None
    value = zlib.crc32(start[: field.start(1)] + BLANK["crc32"].encode() + start[field.end(1) :])
    while chunk := stream.read(2**22):
        value = zlib.crc32(chunk, value)
    return field.start(1), field[1], b"%08x" % value


def fill_in_checksum(file: Path) -> None:
    with file.open("rb+") as stream:
        # The library writes the keys of the metadata in any order, and equal weights should give equal files.
        start, pair = stream.read(256), (b'"format":"pt"', b'"crc32":"00000000"')
        stream.seek(0)
        stream.write(start.replace(b",".join(pair), b",".join(pair[::-1])))
        stream.seek(0)
        sums = _sums(stream)
        assert sums, "it was written with BLANK as its metadata"
        stream.seek(sums[0])
        stream.write(sums[2])


def check_undamaged(file: Path) -> None:
    """A file that has no checksum passes. One command opens a file many times, and reads it whole once."""
    status = file.stat()
    if not _is_whole(file, status.st_ino, status.st_size, status.st_ctime_ns):
        raise BLTError(
            f"{file} is truncated or damaged: it does not match its checksum. Restore it from a copy."
        )


@lru_cache(maxsize=256)
def _is_whole(file: Path, *_version: int) -> bool:
    if file.suffix == ".safetensors":
        with file.open("rb") as stream:
            return (sums := _sums(stream)) is None or sums[1] == sums[2]
    try:
        # torch writes a zip archive, and does not check it.
        with zipfile.ZipFile(file) as archive:
            return not any(each.CRC for each in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError, RuntimeError, OSError, zlib.error):
        return False
