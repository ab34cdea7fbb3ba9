"""What the tests of readers and stores share."""

import bz2
import gzip
import io
import lzma
from pathlib import Path

import pyarrow as pa
import zstandard

from blt.data.build import StoreBuilder
from blt.data.config import Source
from tests.commands import FIXTURES

FAULTS = FIXTURES / "faults"
BUILDER = StoreBuilder(Path("cache"))
COMPRESSORS = {
    "": bytes,
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": zstandard.ZstdCompressor(write_checksum=True).compress,
}


def contents(store):
    return [bytes(document.data) for document in store.documents()]


def put(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def read(name, content=None, **options):
    if content is not None:
        put(name, content)
    return contents(BUILDER.whole(Source(str(name), **options)))


def written(write, table, **options):
    stream = io.BytesIO()
    write(table, stream, **options)
    return stream.getvalue()


def write_arrow(table, stream, opener=pa.ipc.new_stream):
    with opener(stream, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
