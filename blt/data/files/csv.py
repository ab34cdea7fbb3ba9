"""CSV and TSV."""

import csv
import re
from collections.abc import Generator, Iterator
from itertools import chain, islice
from typing import Any

from blt.data.files.opened import DataFile
from blt.data.records import Record, over_the_limit
from blt.errors import BLTError, require

_HINT = (
    "Set data.delimiter if it is another character, data.skip_lines if a title precedes the header, "
    "or data.header=false if there is none."
)
_HEADER = re.compile(r"[;|\t]|(^|,)(text|content)($|,)", re.IGNORECASE)


def read_delimited(delimiter: str, file: DataFile) -> Iterator[Record]:
    delimiter, has_header = file.source.delimiter or delimiter, file.source.header
    rows, reader = cells(file, delimiter), file.rows()
    if (top := next(rows, None)) is None:
        return
    has_spaces = has_header and len(top) > 1 and all(name[:1] == " " for name in top[1:])
    if has_spaces and file.source.as_before:
        file.warn("space", f"{file.path} has a space after each delimiter, which this run has read as text.")
    elif has_spaces:
        rows.close()
        file.line, rows = 0, cells(file, delimiter, skips_spaces=True)
        top = next(rows)
    place = file.place
    names = top if has_header else [str(number + 1) for number in range(len(top))]
    first = list(islice(rows, 1)) if has_header else [top]
    # A lone cell may also be a title, or a header with another delimiter.
    is_name = top[0].isidentifier() and not (first and _HEADER.search(first[0][0]))
    try:
        columns = reader.choose(
            names, names if len(names) == 1 and (is_name or not has_header) else [], place
        )
    except BLTError as error:
        raise BLTError(f"{error}\n{_HINT}") from None
    indices = [names.index(column.name) for column in columns]
    if has_header and len(columns[0].name) >= 40:
        is_named = file.source.column or file.source.keeps_whole
        (file.warn if is_named else file.doubt)(
            "header", f"{place} is taken for a header. If it is a record, set data.header=false."
        )
    for row in chain(first, rows):
        if len(row) < len(names) or any(row[len(names) :]):
            yield Record(
                broken=f"{file.place}: {len(row)} cells, but the {'header' if has_header else 'first record'} has "
                f"{len(names)}. A cell that holds {delimiter!r} needs quotes.\n{_HINT}"
            )
            continue
        if any(("\n" in cell or "\r" in cell) and _holds_rows(cell, delimiter, len(names)) for cell in row):
            file.doubt(
                "quotes",
                f"{file.place}: a quoted cell ends here that looks like several records. "
                "If quotes are plain text in this file, set data.quoted=false.",
            )
        yield reader.of_cells([row[index] for index in indices], file.line)


def _holds_rows(cell: str, delimiter: str, columns: int) -> bool:
    """Whether its lines would have been whole rows, had a quote not joined them."""
    line_ends = len(re.findall("[\r\n]+", cell))
    # Prose has commas too, but with a space after them.
    delimiters = cell.replace(", ", "").count(delimiter)
    return (columns > 1 or delimiter == "\t") and delimiters == line_ends * (columns - 1)


def cells(file: DataFile, delimiter: str, skips_spaces: bool = False) -> Generator[list[str], None, None]:
    """The rows that are not blank."""
    quoting: Any = csv.QUOTE_MINIMAL if file.source.quoted else csv.QUOTE_NONE
    previous_limit = csv.field_size_limit(file.source.max_record_bytes)
    try:
        with file.text() as text:
            rows = csv.reader(
                file.lines(text),
                delimiter=delimiter,
                quoting=quoting,
                strict=True,
                skipinitialspace=skips_spaces,
            )
            yield from (row for row in rows if "".join(row).strip())
    except csv.Error as error:
        require("field limit" not in str(error), over_the_limit(file.place, file.source))
        raise BLTError(
            f"{file.place}: broken quoting: {error}. If quotes are plain text here, set data.quoted=false.\n{_HINT}"
        ) from None
    finally:
        csv.field_size_limit(previous_limit)
