"""How much text a source holds, estimated for a plan without building its store."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from blt.data.build import StoreBuilder
from blt.data.config import Source
from blt.data.conversations import rendered
from blt.data.files.formats import read_file, with_conversations_named
from blt.errors import BLTError, first_line
from blt.text.chat import BYTE_TEMPLATE, ChatTemplate

_READ_BYTES = 16 * 2**20  # Of files, as they lie on disk.
_KEPT_BYTES = 2**20


@dataclass(frozen=True)
class Extent:
    size: float | None  # In positions: a document takes one more than its bytes.
    basis: str  # How the size is known, or why it is not.
    text: bytes = b""  # A sample.


def extent_of(source: Source, cache_dir: Path, template: ChatTemplate = BYTE_TEMPLATE) -> Extent:
    held_out = 0.0 if source.names_validation else source.valid_fraction
    if source.hub:
        if not source.max_bytes:
            return Extent(None, "a hub dataset is not read for a plan. Set data.max_bytes")
        return Extent(source.max_bytes * (1 - held_out), "data.max_bytes")
    try:
        return _of_files(source, StoreBuilder(cache_dir, chat_template=template), held_out)
    except BLTError as error:  # Plans are often made away from the data.
        return Extent(None, first_line(error))


def _of_files(source: Source, builder: StoreBuilder, held_out: float) -> Extent:
    sizes = {file: file.stat().st_size for file in builder.splits(source).train}
    total, step = sum(sizes.values()), -(-sum(sizes.values()) // _READ_BYTES) or 1
    source = with_conversations_named(source, next(iter(sizes)))
    # Small files are read whole, which shows what compression and other columns take.
    chosen = [file for file, size in sizes.items() if size <= _READ_BYTES][::step]
    positions, text = 0, bytearray()
    for file in chosen or list(sizes)[:1]:
        limit = len(text) + _KEPT_BYTES // max(len(chosen), 1)
        for chunk, ends_document in _chunks(file, source, builder.chat_template):
            positions += len(chunk) + ends_document
            text += chunk[: limit - len(text)]
            if not chosen and len(text) == limit:
                break
    read = sum(sizes[file] for file in chosen)
    if len(chosen) == len(sizes):
        size, basis = float(positions), "reading it"
    elif stored := builder.stored_positions(source, held_out):
        size, basis = stored, "its store"
    elif read:
        size, basis = positions * total / read, "a sample of its files"
    else:
        size, basis = total, "its size on disk; after blt prepare it is exact"
    return Extent(size * (1 - held_out), basis, bytes(text))


def _chunks(file: Path, source: Source, template: ChatTemplate) -> Iterator[tuple[bytes, bool]]:
    for record in read_file(file, source):
        turns = rendered(record.messages or (), template, None).documents
        yield from ((chunk, False) for chunk in record.chunks or [bytes(each.data) for each in turns])
        yield b"", not record.broken
