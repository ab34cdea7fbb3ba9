"""Parquet and Arrow, a few records at a time."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from blt.data.files.opened import ARCHIVE_ERRORS, DataFile, is_compressed
from blt.data.records import Record
from blt.errors import BLTError, first_line

_BATCH_BYTES = 2**25
# From a schema to the names of the columns that are wanted.
_Choose = Callable[[Any], list[str]]


def read_parquet(file: DataFile) -> Iterator[Record]:
    return _records(file, _parquet_batches)


def read_arrow(file: DataFile) -> Iterator[Record]:
    return _records(file, _arrow_batches)


def _records(file: DataFile, batches: Callable[[IO[bytes], _Choose], Iterator[Any]]) -> Iterator[Record]:
    rows, number = file.rows("record"), 0

    def choose(schema: Any) -> list[str]:
        textual = [each.name for each in schema if _may_hold_text(each.type)]
        return [column.name for column in rows.choose(schema.names, textual, str(file.path))]

    try:
        with _seekable(file) as stream:
            for batch in batches(stream, choose):
                columns = [batch[column.name] for column in rows.columns]
                for column in columns:
                    column.validate(full=True)
                for cells in zip(*columns, strict=True):
                    number += 1
                    yield rows.of_cells([cell.as_py(maps_as_pydicts="lossy") for cell in cells], number)
    except OverflowError as error:
        raise BLTError(
            f"{file.path}, record {number}: a field beside the text cannot be read: {error}"
        ) from None
    except (pa.ArrowException, UnicodeError, *ARCHIVE_ERRORS) as error:
        raise BLTError(
            f"{file.path} is truncated or damaged after record {number}: {first_line(error)}"
        ) from None


def _may_hold_text(kind: Any) -> bool:
    """Any type that is not known to hold none, so that the text never loses to a column of ids."""
    if pa.types.is_dictionary(kind):
        return _may_hold_text(kind.value_type)
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean)
    return not any(test(kind) for test in (*tests, pa.types.is_temporal))


@contextmanager
def _seekable(file: DataFile) -> Iterator[IO[bytes]]:
    """Both formats keep their index at the end, so a compressed file is unpacked first."""
    with file.stream() as stream, tempfile.TemporaryFile() as unpacked:
        if is_compressed(file.path):
            shutil.copyfileobj(stream, unpacked)
            unpacked.seek(0)
        yield unpacked if is_compressed(file.path) else stream


def _parquet_batches(stream: IO[bytes], choose: _Choose) -> Iterator[Any]:
    table = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True)
    names, count = list(dict.fromkeys(choose(table.schema_arrow))), 0
    for index in range(table.num_row_groups):
        size = _rows_at_once(table.metadata.row_group(index))
        for batch in table.iter_batches(size, [index], names, use_threads=False):
            count += len(batch)
            yield batch
    if count != table.metadata.num_rows:
        raise EOFError(f"its footer counts {table.metadata.num_rows:,} records")


def _rows_at_once(group: Any) -> int:
    """A dictionary lets every row be nearly as large as the whole group is on record."""
    surely_fit = _BATCH_BYTES // max(group.total_byte_size, 1)
    # Thousands of rows are seldom large, and would be slow one at a time.
    return int(min(max(surely_fit, 8 if group.num_rows > 1000 else 1), 256))


def _arrow_batches(stream: IO[bytes], choose: _Choose) -> Iterator[Any]:
    # Arrow has a file layout and a stream layout; `datasets` writes the latter.
    is_file = stream.read(6) == b"ARROW1"
    stream.seek(0)
    reader = pa.ipc.open_file(stream) if is_file else pa.ipc.open_stream(stream)
    choose(reader.schema)
    if is_file:
        yield from map(reader.get_batch, range(reader.num_record_batches))
        return
    end = stream.tell()
    for batch in reader:
        end = stream.tell()
        yield batch
    # pyarrow takes a stream that was cut between two batches for a shorter one.
    stream.seek(-4, 1)
    if stream.tell() < end or stream.read(5) != bytes(4):
        raise EOFError("the stream does not end with its end mark")
