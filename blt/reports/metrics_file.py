"""Reads a run's metrics.csv, which the run may still be writing."""

import csv
from contextlib import suppress
from pathlib import Path


def read_rows(file: Path) -> list[dict[str, float]]:
    """Without what a kill or a power cut leaves: a last line cut short, or a run of NUL bytes."""
    text = file.read_text("utf-8", errors="replace") if file.exists() else ""
    rows = []
    for row in csv.DictReader(line for line in text.split("\n")[:-1] if "\0" not in line):
        with suppress(ValueError, TypeError, KeyError):
            rows.append(
                {key: float(value) for key, value in row.items() if value != ""} | {"step": int(row["step"])}
            )
    return rows
