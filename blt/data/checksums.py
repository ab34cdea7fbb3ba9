"""Memory-mapped files with a checksum for each block, so that what is read is checked and nothing else is."""

import mmap
import zlib
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

BLOCK = 2**14


class Damage(Exception):
    """A stored file is not as it was written. The argument is its path."""


def sums_file(file: Path) -> Path:
    return file.with_name(f"{file.name}.crc")


def sums_size(size: int) -> int:
    return 4 * -(-size // BLOCK)


def _sums_of(file: Path) -> bytes:
    with file.open("rb", buffering=2**20) as stream:
        return np.fromiter(map(zlib.crc32, iter(partial(stream.read, BLOCK), b"")), "<u4").tobytes()


def write_sums(file: Path) -> None:
    sums_file(file).write_bytes(_sums_of(file))


def matches_sums(file: Path) -> bool:
    return sums_file(file).read_bytes() == _sums_of(file)


# A map holds a file descriptor, and a store may have more files than a process may have of those.
@lru_cache(maxsize=512)
def mapped(file: Path, dtype: str) -> np.ndarray:
    with file.open("rb") as stream:
        return np.frombuffer(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ), dtype=dtype)


def check_range(file: Path, start: int, stop: int) -> None:
    """Raises Damage unless the blocks that hold these bytes match their checksums."""
    data, sums = mapped(file, "u1"), mapped(sums_file(file), "<u4")
    for block in range(max(start, 0) // BLOCK, -(-min(stop, len(data)) // BLOCK)):
        if zlib.crc32(data.data[block * BLOCK : (block + 1) * BLOCK]) != sums[block]:
            raise Damage(file)
