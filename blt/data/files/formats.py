"""Chooses the reader for a file by its name, and tells a table of conversations from one of text by its columns."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path

from blt.data.config import CONVERSATION_COLUMNS, TABLES, Source
from blt.data.files.csv import read_delimited
from blt.data.files.json import read_json_items, read_json_lines
from blt.data.files.opened import DataFile, content_suffix
from blt.data.files.text import read_plain
from blt.data.records import Findings, Record
from blt.errors import BLTError, require

_FORMATS = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
}
OF_RECORDS = dict.fromkeys((".fa", ".fasta", ".fas", ".fna", ".faa", ".ffn", ".frn", ".fsa"), "fasta")
_FIRST_ROWS = 20
OF_RECORDS |= {".fq": "fastq", ".fastq": "fastq", ".wet": "wet"}
_CONTAINERS = {".zip", ".tar", ".tgz", ".7z", ".xlsx", ".xls", ".docx", ".pdf"}
_READERS: dict[str, Callable[[DataFile], Iterator[Record]]] = {
    "text": read_plain,
    "raw": read_plain,
    "jsonl": read_json_lines,
    "json": read_json_items,
    "csv": partial(read_delimited, ","),
    "tsv": partial(read_delimited, "\t"),
    # Loading a library is left to those who need it.
    "parquet": lambda file: import_module("blt.data.files.parquet").read_parquet(file),
    "arrow": lambda file: import_module("blt.data.files.parquet").read_arrow(file),
    "fasta": lambda file: import_module("blt.data.files.fasta").read_fasta(file),
    "fastq": lambda file: import_module("blt.data.files.fasta").read_fastq(file),
    "wet": lambda file: import_module("blt.data.files.wet").read_wet(file),
}


def format_of(path: Path, source: Source) -> str:
    if source.format != "auto":
        return source.format
    suffix = content_suffix(path)
    return _FORMATS.get(suffix) or ("text" if source.as_before else OF_RECORDS.get(suffix, "text"))


def read_file(path: Path, source: Source, findings: Findings | None = None) -> Iterator[Record]:
    """The file's documents. Use up each one's chunks before asking for the next."""
    form, suffix = format_of(path, source), content_suffix(path)
    leave_out = "or leave it out with data.exclude."
    require(
        source.format != "auto" or suffix not in _CONTAINERS,
        f"{path} is a {suffix} file. Extract its text, set data.format=raw to train on its bytes, {leave_out}",
    )
    file = DataFile(path, source, findings or Findings())
    if form == "raw" and suffix in OF_RECORDS:
        file.doubt(
            "raw",
            f"{path} would be trained on with its headers. Without data.format=raw, its records are read.",
        )
    if suffix == ".warc" and source.format == "auto":
        file.doubt("warc", f"{path} is a web archive, with headers and HTML. Take its WET file, {leave_out}")
    require(
        form in TABLES or not source.keeps_whole,
        f"{path} is read as {form.replace('text', 'plain text')}, which has no "
        f"{'label' if source.label_column else 'prompt'} column. Set data.format, {leave_out}",
    )
    if form in ("text", "raw"):
        require(
            not source.column or source.format != "auto" or suffix in (".txt", ".md"),
            f"{path} would be read as plain text, which has no column. Set data.format, {leave_out}",
        )
    else:
        key = "separator" if source.separator else f"documents={source.documents}"
        require(not source.splits_text, f"data.{key} splits text files, but {path} is read as {form}.")
    return _READERS[form](file)


def with_conversations_named(source: Source, file: Path) -> Source:
    """Where no column is named and none holds text, one that holds conversations is taken."""
    if (
        source.column
        or source.keeps_whole
        or format_of(file, source) not in TABLES
        or _reads(replace(source, strict=True), file)
    ):
        return source
    candidates = (replace(source, messages_column=name) for name in CONVERSATION_COLUMNS)
    return next((each for each in candidates if _reads(replace(each, strict=False), file)), source)


def _reads(source: Source, file: Path) -> bool:
    with suppress(BLTError):
        for record in islice(read_file(file, source), _FIRST_ROWS):
            if record.messages is not None or any(record.chunks):
                return True
            if record.broken and not source.skip_broken:  # It may be endless.
                break
    return False
