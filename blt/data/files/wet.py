"""Common Crawl's WET files, through warcio. The text of each page is a document."""

from collections.abc import Iterator
from typing import Any

from warcio.archiveiterator import WARCIterator
from warcio.exceptions import ArchiveLoadFailed

from blt.data.files.opened import ARCHIVE_ERRORS, DataFile
from blt.data.records import Record, over_the_limit
from blt.errors import BLTError, first_line, require


class _Watched:
    """warcio takes a damaged archive, or a cut within a record's header, for the end of the file."""

    def __init__(self, file: DataFile, stream: Any) -> None:
        self.file, self.stream, self.tail = file, stream, b""

    def read(self, size: int = -1) -> bytes:
        try:
            data: bytes = self.stream.read(size)
        except ARCHIVE_ERRORS as error:
            raise BLTError(f"{self.file.path} is truncated or damaged: {first_line(error)}") from None
        self.tail = (self.tail + data[-4:])[-4:]
        return data


def read_wet(file: DataFile) -> Iterator[Record]:
    with file.stream() as stream:
        records = WARCIterator(watched := _Watched(file, stream), no_record_parse=True)
        try:
            for number, record in enumerate(records, 1):
                place = f"{file.path}, record {number}"
                require(
                    record.length is not None and not records.err_count, f"{place} is cut short or damaged."
                )
                require(
                    record.rec_type != "response",
                    f"{place} is a web page with its headers. Take the crawl's WET file.",
                )
                if record.length > file.source.max_record_bytes:
                    yield Record(broken=over_the_limit(place, file.source))
                elif record.rec_type == "conversion":
                    require(len(text := record.raw_stream.read()) == record.length, f"{place} is cut short.")
                    yield Record((text,))
        except ArchiveLoadFailed as error:
            raise BLTError(
                f"{file.path} is damaged, or is not a WET file: {first_line(error):.100}"
            ) from None
        require(
            not records.err_count and watched.tail in (b"", b"\r\n\r\n"),
            f"{file.path} is cut short or damaged: its records do not end where their headers say.",
        )
