"""Writes one shard of the byte store, and holds out its share for validation.

A shard is a folder with a manifest and, for each of `train` and `valid`:
    .bytes    the documents, end to end
    .starts   int64: the position at which each document starts, then the total. A document of n bytes
              takes n + 1 positions, so document i starts at byte `starts[i] - i`.
    .prompts  int64, for pairs only: each document's prompt length
    .gaps     int64, for conversations only: the positions at which each run of turns between two
              replies starts and stops
    .labels   int64, for labelled texts only: each label's start and stop, as positions, and its place among the
              manifest's names
Since version 2, each of these has a .crc beside it, with the checksums of its blocks.
"""

import hashlib
import json
import logging
import struct
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from blt.data.config import Source
from blt.data.conversations import rendered, writes_reasoning
from blt.data.labels import MOST_LABELS, within
from blt.data.records import Findings, Record
from blt.data.store import write_sums
from blt.documents import Document, LabelUnit
from blt.errors import BLTError, require
from blt.io.files import write_record
from blt.text.chat import ChatTemplate, Message

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
SPLITS = ("train", "valid")
# A longer document is held out in blocks, so that one large file also gives both splits.
LARGEST_WHOLE_DOCUMENT = 2**20
HELD_OUT_BLOCK = 2**14
_int64 = struct.Struct("<q").pack


@dataclass(frozen=True)
class ShardOptions:
    source: Source
    held_out: float  # The fraction that goes to `valid`.
    context: int | None  # For pairs and labelled texts, the length that each must fit in.
    chat_template: ChatTemplate | None = None  # For conversations.


class _Split:
    def __init__(self, stem: Path, options: ShardOptions, files: ExitStack, names: dict[str, int]) -> None:
        def create(suffix: str) -> Any:
            return files.enter_context(stem.with_suffix(suffix).open("wb"))

        self.data, self.starts = create(".bytes"), create(".starts")
        self.prompts = create(".prompts") if options.source.has_pairs else None
        self.gaps = create(".gaps") if options.chat_template else None
        self.labels = create(".labels") if options.source.label_column else None
        self.names = names
        self.starts.write(_int64(0))
        self.bytes = self.documents = self.gap_count = self.label_count = 0
        self.digest = hashlib.sha256()

    def write(self, chunk: bytes) -> None:
        self.data.write(chunk)
        self.digest.update(chunk)
        self.bytes += len(chunk)

    def end_document(self, prompt_bytes: int = 0) -> None:
        self.documents += 1
        self.starts.write(_int64(self.bytes + self.documents))
        if self.prompts:
            self.prompts.write(_int64(prompt_bytes))
        self.digest.update(_int64(self.bytes) + _int64(prompt_bytes))

    def add(self, document: Document) -> None:
        start = self.bytes + self.documents
        self.write(bytes(document.data))
        self.end_document(document.prompt_bytes)
        if self.gaps and document.gaps:
            positions = b"".join(_int64(start + edge) for gap in document.gaps for edge in gap)
            self.gaps.write(positions)
            self.digest.update(positions)
            self.gap_count += len(document.gaps)
        if self.labels:
            numbers = [(start + a, start + b, self.names[name]) for a, b, name in document.labels]
            self.labels.write(np.array(numbers, "<i8").tobytes())
            self.digest.update(json.dumps(document.labels).encode())
            self.label_count += len(numbers)

    def summary(self) -> dict[str, Any]:
        more = {"gaps": self.gap_count} if self.gaps else {"labels": self.label_count} if self.labels else {}
        return {"documents": self.documents, "bytes": self.bytes, "digest": self.digest.hexdigest()} | more


class ShardWriter(ExitStack):
    def __init__(self, folder: Path, options: ShardOptions) -> None:
        super().__init__()
        self.folder, self.options = folder, options
        self.names: dict[str, int] = {}  # Of the labels.
        self.unit: LabelUnit | None = None
        self.train = _Split(folder / "train", options, self, self.names)
        self.valid = _Split(folder / "valid", options, self, self.names)
        self.findings = Findings()
        self.records = self.empty = self.too_long = self.cut = self.broken = 0
        self.first_broken = ""

    @property
    def size(self) -> int:
        return self.train.bytes + self.valid.bytes

    def add(self, record: Record, origin: str) -> None:
        if record.broken:
            self._skip_broken(record.broken)
            return
        if record.messages is not None:
            self._add_conversation(record.messages, f"{origin}:{record.place}")
            return
        if record.labelled:
            self._add_labelled(record.labelled, record.unit, f"{origin}:{record.place}")
            return
        self.records += 1
        chunks, head = iter(record.chunks), b""
        for chunk in chunks:
            head += chunk
            if len(head) > LARGEST_WHOLE_DOCUMENT and not self.options.source.has_pairs:
                self._add_in_blocks(chain([head], chunks))
                return
        context = self.options.context
        if len(head) == record.prompt_bytes:
            self.empty += 1
        elif context and len(head) >= context:
            require(
                self.options.source.skip_long_pairs,
                f"{origin}:{record.place}: this pair needs {len(head) + 1} positions, and model.context is "
                f"{context}. Raise it (and entropy.model.context, if both stages run), or set data.skip_long_pairs=true.",
            )
            self.too_long += 1
        else:
            self._split_for(head).add(Document(head, record.prompt_bytes))

    def _add_conversation(self, messages: Sequence[Message], place: str) -> None:
        source, context = self.options.source, self.options.context
        assert self.options.chat_template
        try:
            result = rendered(messages, self.options.chat_template, context, source.as_before)
        except BLTError as error:
            self._skip_broken(f"{place}: {error}")
            return
        self.records += 1
        if any(each.reasoning for each in messages) and not writes_reasoning(self.options.chat_template):
            self.findings.warnings.setdefault(
                "reasoning",
                f"{place}: the model's chat template writes no reasoning, so only the answers are trained on.",
            )
        require(
            not result.needed or source.drops_long_records,
            f"{place}: this conversation needs {result.needed} positions or more, and model.context is {context}. "
            "Raise it (and entropy.model.context, if both stages run), or set data.long_conversations=cut or skip.",
        )
        if result.needed and not (result.documents and source.long_conversations == "cut"):
            self.too_long += 1
        elif not any(len(each.data) > each.prompt_bytes for each in result.documents):
            self.empty += 1
        else:
            self.cut += bool(result.needed)
            # Not by its bytes, so that models with other templates hold out the same conversations.
            split = self._split_for("".join(each.content for each in messages).encode())
            for document in result.documents:
                split.add(document)

    def _add_labelled(self, document: Document, unit: LabelUnit, place: str) -> None:
        source, context, size = self.options.source, self.options.context, len(document.data)
        if size and self.unit not in (None, unit):
            self._skip_broken(
                f"{place}: this record has a tag for each {unit}, and earlier ones for each {self.unit}."
            )
            return
        self.records += 1
        if not size:
            self.empty += 1
            return
        if context and size >= context:
            require(
                source.drops_long_records,
                f"{place}: this text needs {size + 1:,} positions, and the context is {context:,}. Set data.long_texts=cut "
                "or skip, or raise context (in training model.context, and entropy.model.context if both stages run).",
            )
            document = within(document, context - 1, unit)
            if source.long_texts == "skip" or not document.data:
                self.too_long += 1
                return
            self.cut += 1
        self.unit = unit
        for label in document.labels:
            self.names.setdefault(label.name, len(self.names))
        require(
            len(self.names) <= MOST_LABELS,
            f"{place}: the column {source.label_column!r} has over {MOST_LABELS:,} different labels. Is it the right one?",
        )
        self._split_for(bytes(document.data)).add(document)

    def _skip_broken(self, cause: str) -> None:
        if not self.options.source.skip_broken:
            # If the first row fails, the cause is more likely a key that is wrong for all.
            raise BLTError(
                cause + " To skip and count such records, set data.skip_broken=true." * bool(self.records)
            )
        self.broken += 1
        self.first_broken = self.first_broken or cause

    def finish(self, **extra: object) -> None:
        self.close()
        for file in list(self.folder.iterdir()):
            write_sums(file)
        manifest = {
            "format_version": FORMAT_VERSION,
            "train": self.train.summary(),
            "valid": self.valid.summary(),
            "empty": self.empty,
            "too_long": self.too_long,
            "cut": self.cut,
            "broken": self.broken,
            "first_broken": self.first_broken,
            "documents": self.records - self.empty - self.too_long,  # A long one lies in several pieces.
            **asdict(self.findings),
            **({"label_names": list(self.names), "label_unit": self.unit} if self.unit else {}),
        }
        write_record(self.folder / "manifest.json", manifest | extra)

    def _split_for(self, content: bytes) -> _Split:
        """By content alone: other files cannot change the outcome, and duplicates stay together."""
        mixed = zlib.crc32(content) * 0x9E3779B1 % 2**32
        return self.valid if mixed < self.options.held_out * 2**32 else self.train

    def _add_in_blocks(self, chunks: Iterable[bytes]) -> None:
        current = None
        for block in _blocks(chunks):
            split = self._split_for(block)
            if current is not None and split is not current:
                current.end_document()
            split.write(block)
            current = split
        assert current is not None
        current.end_document()


def content_digest(documents: Iterable[tuple[Any, int]]) -> str:
    """What the manifest has for a split of these documents, each with its prompt's length."""
    state, size = hashlib.sha256(), 0
    for data, prompt_bytes in documents:
        size += len(data)
        state.update(data)
        state.update(_int64(size) + _int64(prompt_bytes))
    return state.hexdigest()


def _blocks(chunks: Iterable[bytes]) -> Iterator[bytes]:
    rest = b""
    for chunk in chunks:
        data = rest + chunk
        whole = len(data) - len(data) % HELD_OUT_BLOCK
        yield from (data[start : start + HELD_OUT_BLOCK] for start in range(0, whole, HELD_OUT_BLOCK))
        rest = data[whole:]
    if rest:
        yield rest
