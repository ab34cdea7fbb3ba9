"""Reads Parquet and Arrow files, a few rows at a time."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from blt.data.config import Source
from blt.data.discovery import ARCHIVE_ERRORS, content_suffix, open_decompressed
from blt.data.records import Record, RowReader, choose_columns
from blt.errors import BLTError, first_line

_TEXT_TYPES = {pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary()}


@contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    """Both formats keep their index at the end, so a compressed file is unpacked first."""
    with open_decompressed(path) as stream, tempfile.TemporaryFile() as unpacked:
        if content_suffix(path) == path.suffix.lower():
            yield stream
        else:
            shutil.copyfileobj(stream, unpacked)
            unpacked.seek(0)
            yield unpacked


def read_table(path: Path, form: str, source: Source) -> Iterator[Record]:
    def columns_of(schema: Any) -> list[str]:
        textual = [each.name for each in schema if each.type in _TEXT_TYPES or pa.types.is_nested(each.type)]
        return choose_columns(schema.names, textual, source, str(path))

    rows, number = RowReader(source, str(path), "row"), 0
    try:
        with _seekable(path) as stream:
            if form == "parquet":
                table = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
                columns = columns_of(table.schema_arrow)
                batches = table.iter_batches(batch_size=256, columns=columns)
            else:
                # Arrow has a file layout and a stream layout; `datasets` writes the latter.
                is_file = stream.read(6) == b"ARROW1"
                stream.seek(0)
                reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
                columns = columns_of(reader.schema)
                batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
            for batch in batches:
                for cells in zip(*(batch[column].to_pylist() for column in columns), strict=True):
                    number += 1
                    yield rows.of_cells(cells, number)
    except (pa.ArrowException, *ARCHIVE_ERRORS) as error:
        raise BLTError(f"{path} is truncated or damaged after row {number}: {first_line(error)}") from None
