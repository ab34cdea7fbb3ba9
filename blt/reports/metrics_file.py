"""Reads a run's metrics.csv, which the run may still be writing, or a spreadsheet may have saved again."""

import csv
from pathlib import Path

from blt.errors import BLTError, require

_READ_BY_NAME = ("step", "loss", "bpb", "valid_bpb", "train_bytes")
_REMEDY = "Mend it, or move it away to go on without its rows."


def read_rows(file: Path) -> list[dict[str, float]]:
    """Without what a kill or a power cut leaves: a last line cut short, or a run of NUL bytes."""
    try:
        text = file.read_text("utf-8-sig") if file.exists() else ""
    except UnicodeError:
        raise BLTError(f"{file} is damaged, or is not in UTF-8.\n{_REMEDY}") from None
    lines = ["" if "\0\0" in line or not line.strip("\0") else line for line in text.split("\n")]
    delimiter = max(",;\t", key=next(filter(str.strip, lines), "").count)
    table = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    names, rows = list[str](), []
    try:
        for cells in ([cell.strip() for cell in row] for row in table if "".join(row).strip()):
            is_unended = table.line_num == len(lines)
            if not names:
                names = [*map(_name, cells)]
                require("step" in names or "step".startswith(text), "expected a header with the column step")
            elif not (is_unended and _is_cut(cells, names, delimiter)):
                rows.append(_row(cells, names, delimiter))
    except (ValueError, csv.Error) as error:
        raise BLTError(f"{file}, line {table.line_num}: {error}.\n{_REMEDY}") from None
    return rows


def _name(cell: str) -> str:
    return plain if (plain := cell.lower().replace(" ", "_")) in _READ_BY_NAME else cell


def _is_cut(cells: list[str], names: list[str], delimiter: str) -> bool:
    """A cut takes cells away, or spoils the last. Anything else is an error like that of any line."""
    try:
        _row(cells, names, delimiter)
    except ValueError:
        return len(cells) < len(names) or bool(_row([*cells[:-1], "0"], names, delimiter))
    return False


def _row(cells: list[str], names: list[str], delimiter: str) -> dict[str, float]:
    require(len(cells) == len(names), f"{len(cells)} cells, but the header has {len(names)}")
    # Where a comma parts no cells, it is the decimal mark.
    row = {
        name: float(cell if delimiter == "," else cell.replace(",", "."))
        for name, cell in zip(names, cells, strict=True)
        if cell
    }
    require(row.get("step", 0.5).is_integer(), "the step is missing, or is no whole number")
    return row | {"step": int(row["step"])}
