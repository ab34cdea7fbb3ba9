"""Where data comes from, and how it is read."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from string import Formatter
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator

from blt.config.schema import Texts, parse
from blt.data.transforms import Transforms
from blt.errors import BLTError, require, require_positive

Format = Literal[
    "auto", "text", "raw", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "fasta", "fastq", "wet"
]
TABLES = ("json", "jsonl", "csv", "tsv", "parquet", "arrow")
_Name = Annotated[str, BeforeValidator(lambda value: str(value) if type(value) is int else value)]

# OpenAI's name, ShareGPT's, and LMSYS's.
CONVERSATION_COLUMNS = ("messages", "conversations", "conversation")

# The formats that each key applies to.
FORMATS_OF_KEY = {
    "delimiter": ("csv", "tsv"),
    "quoted": ("csv", "tsv"),
    "header": ("csv", "tsv"),
    "rows": ("json", "jsonl"),
    "skip_lines": ("text", "jsonl", "csv", "tsv"),
    "encoding": ("text", "json", "jsonl", "csv", "tsv", "fasta", "fastq"),
    **dict.fromkeys(("column", "join", "skip_broken"), TABLES),
}


def _checked_paths(value: Any) -> Any:
    """Pydantic's own error would name one side of the union. YAML reads a folder called 2024 as a number."""
    names = value if (is_list := isinstance(value, list | tuple)) else [value]
    require(
        all(type(each) in (str, int) for each in names),
        f"name a file, a folder, a glob or a list of them, not {value!r:.60}",
    )
    return tuple(map(str, names)) if is_list else str(value)


# One path stays a string, as stores and runs have recorded it.
Paths = Annotated[str | tuple[str, ...], BeforeValidator(_checked_paths)]


def listed(paths: str | Sequence[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else list(paths or ())


def label_of(paths: str | Sequence[str] | None) -> str:
    names = listed(paths)
    return ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)


@dataclass(frozen=True)
class Source:
    path: Paths | None = None  # With neither a path nor a hub name: the built-in corpus.
    valid_path: Paths | None = None
    valid_fraction: float = 0.05
    weight: float = 1.0

    format: Format = "auto"
    documents: Literal["file", "line", "paragraph"] = "file"
    encoding: str | None = None
    delimiter: str | None = None
    quoted: bool = True
    skip_lines: int = 0
    column: _Name | None = None
    prompt_column: _Name | None = None
    response_column: _Name | None = None
    skip_long_pairs: bool = False
    max_record_bytes: int = 64 * 2**20

    hub: str | None = None
    hub_config: str | None = None
    hub_revision: str | None = None
    hub_split: str = "train"
    hub_valid_split: str | None = None
    max_bytes: int | None = None

    exclude: Texts = ()
    separator: str | None = None
    header: bool = True
    rows: _Name | None = None
    join: str = "\n"
    skip_broken: bool = False

    messages_column: _Name | None = None
    prompt_template: str | None = None
    chat: bool | None = None  # Whether a pair is a conversation. By default, with a template.
    long_conversations: Literal["refuse", "skip", "cut"] = "refuse"

    strict: bool = True  # Refuses a file that looks misread.
    named_splits: bool = True  # Keeps files such as test.jsonl out of training.
    score_copies: bool = False  # Scores held-out text even if training holds it too.

    transforms: Transforms = ()  # Of the training rows, as they are read.

    label_column: _Name | None = None
    tagged: bool = False  # Whether it has a label for each word or byte, and not one for the text.
    long_texts: Literal["refuse", "skip", "cut"] = "refuse"  # Of those with labels.

    # Whether it is read as releases up to 0.2.0 read it. See `blt/data/old_stores.py`.
    as_before: ClassVar[bool] = False
    # If not, `label_column` only says which column is not the text.
    reads_labels: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_positive(self, "weight", "max_record_bytes", "max_bytes")
        for paths in (self.path, self.valid_path):
            require(paths != () and all(listed(paths)), "path is empty: name a file, a folder or a glob")
        require(not (self.path and self.hub), "give path or hub, not both")
        require(self.hub or not self.max_bytes, "max_bytes applies to hub datasets only")
        require(0 < self.valid_fraction <= 0.5, "valid_fraction must be above 0 and at most 0.5")
        require(self.skip_lines >= 0, "skip_lines cannot be negative")
        require(
            self.delimiter is None or len(self.delimiter) == 1,
            "delimiter must be one character, between a table's cells. To split text at a marker, use separator",
        )
        require(self.separator != "" and self.rows != "", "separator and rows cannot be empty")
        require(self.documents == "file" or not self.separator, "give documents or separator, not both")
        require(
            self.prompt_column is None or self.prompt_template is None,
            "give prompt_column or prompt_template, not both",
        )
        require(
            bool(self.prompt_parts) == (self.response_column is not None),
            "prompt_column (or prompt_template) and response_column go together",
        )
        require(
            not (self.column and self.response_column), "give column, or prompt_column and response_column"
        )
        require(
            not (self.messages_column and (self.column or self.response_column)),
            "with messages_column, name no other column",
        )
        require(
            not (self.label_column and self.has_pairs),
            "labels are for the text of data.column, and not for pairs",
        )
        require(not self.column or self.column != self.label_column, "column and label_column must differ")
        require(
            self.format != "raw" or not (self.splits_text or self.encoding),
            "format=raw keeps each file's bytes, so it takes no documents, separator or encoding",
        )
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, UnicodeError):
            raise BLTError(f"encoding {self.encoding!r} is not a text encoding that Python knows") from None

    def unused_keys(self) -> dict[str, str]:
        hub_keys = ("hub_config", "hub_revision", "hub_split", "hub_valid_split")
        unused = {} if self.hub else dict.fromkeys(hub_keys, "data.hub is not set")
        if self.hub and not self.valid_path:
            file_keys = "format documents separator encoding delimiter quoted header skip_lines rows exclude named_splits"
            unused = dict.fromkeys(file_keys.split(), "a hub dataset says itself how its files are read")
        if self.names_validation:
            unused["valid_fraction"] = "the validation data is named"
        if self.column or (self.has_pairs and not self.is_chat):
            unused["long_conversations"] = "the records are not conversations"
        if not self.label_column:
            unused |= dict.fromkeys(("tagged", "long_texts"), "data.label_column is not set")
        of_pairs = dict.fromkeys(("skip_long_pairs", "chat"), "data.prompt_column is not set")
        return unused | ({} if self.response_column else of_pairs)

    @property
    def label(self) -> str:
        return label_of(self.path) or self.hub or "the built-in corpus"

    @property
    def names_validation(self) -> bool:
        return bool(self.valid_path or self.hub_valid_split)

    @property
    def splits_text(self) -> bool:
        return self.documents != "file" or self.separator is not None

    @property
    def has_pairs(self) -> bool:
        """Whether documents have a prompt. Conversations do."""
        return self.response_column is not None or self.messages_column is not None

    @property
    def keeps_whole(self) -> bool:
        """Whether each document must lie in one row."""
        return self.has_pairs or self.label_column is not None

    @property
    def is_chat(self) -> bool:
        wanted = self.prompt_template is not None if self.chat is None else self.chat
        return self.messages_column is not None or (self.has_pairs and wanted)

    @property
    def drops_long_records(self) -> bool:
        if self.label_column:
            return self.long_texts != "refuse"
        return (self.skip_long_pairs and bool(self.response_column)) or self.long_conversations != "refuse"

    @property
    def prompt_parts(self) -> list[tuple[str, str | None]]:
        """Each fixed text of the prompt, with the column that follows it."""
        if self.prompt_template is None:
            return [] if self.prompt_column is None else [("", self.prompt_column)]
        try:
            # A shell makes a real line end hard to type.
            parts = list(Formatter().parse(self.prompt_template.replace("\\n", "\n")))
        except ValueError as error:
            raise BLTError(f"prompt_template: {error}. Write a brace of the text twice") from None
        require(
            any(name for _, name, _, _ in parts)
            and not any(name == "" or any(rest) for _, name, *rest in parts),
            "prompt_template must name columns, as in {instruction}. Write a brace of the text twice",
        )
        return [(text, name) for text, name, _, _ in parts]


@dataclass(frozen=True)
class DataConfig(Source):
    """One source, or a mixture. Each entry of `sources` overrides the keys beside `sources`."""

    sources: dict[str, dict[str, Any]] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            not (self.sources and (self.path or self.hub or self.valid_path)),
            "with sources, each source names its own path, hub or valid_path",
        )
        if self.sources:
            self.named_sources()

    def unused_keys(self) -> dict[str, str]:
        own = [source.unused_keys() for source in self.named_sources().values()]
        return {key: reason for key, reason in own[0].items() if all(key in each for each in own)}

    def named_sources(self) -> dict[str, Source]:
        shared = {item.name: getattr(self, item.name) for item in fields(Source)}
        return {
            name: parse(Source, shared | own, f"sources.{name}")
            for name, own in (self.sources or {"data": {}}).items()
        }


def reading_options(source: Source) -> Source:
    """The source without what cannot change the documents read from a given file."""
    chosen_later = "path valid_path exclude weight valid_fraction named_splits score_copies transforms"
    return replace(source, **{key: getattr(Source, key) for key in chosen_later.split()})
