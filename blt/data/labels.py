"""Labelled records: a label for a whole text, for each word of a list, or for each byte."""

import json
import re
from collections.abc import Callable, Sequence

from blt.documents import Document, Label, Labelled, LabelUnit
from blt.errors import BLTError, require
from blt.text.chat import is_empty

MOST_LABELS = 4096
_LONGEST_NAME = 256


def of_words(words: Sequence[bytes], names: Sequence[str]) -> Labelled:
    """Joined by spaces."""
    labels, start = [], 0
    for word, name in zip(words, names, strict=True):
        labels.append(Label(start, start + len(word), name))
        start += len(word) + 1
    return Labelled.of(b" ".join(words), labels)


def of_bytes(data: bytes, names: Sequence[str]) -> Labelled:
    return Labelled.of(data, [Label(start, start + 1, name) for start, name in enumerate(names)])


def words_of(document: Document) -> list[bytes]:
    """A text with one label is one word."""
    return [bytes(document.data[start:stop]) for start, stop, _ in document.labels]


def with_words_changed(document: Document, change: Callable[[bytes], bytes]) -> Labelled:
    return of_words([*map(change, words_of(document))], [each.name for each in document.labels])


def name_of(cell: object) -> str:
    """The same for a number as for the text that a CSV file would hold."""
    cell = cell.strip() if isinstance(cell, str) else cell
    require(not is_empty(cell), "the label is missing.")
    hint = " For a label on each word or byte, use objective=tag." * isinstance(cell, list)
    require(
        isinstance(cell, str | int | float), f"a label must be a text or a number, not {cell!r:.40}.{hint}"
    )
    name = json.dumps(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    name = cell if isinstance(cell, str) else name
    require(len(name) <= _LONGEST_NAME, f"the label {name!r:.40} has over {_LONGEST_NAME} characters.")
    require(name.encode(errors="ignore").decode() == name, "the label is not validly encoded.")
    return name


def tagged(text: object, tags: object, bytes_of: Callable[[object], bytes]) -> tuple[Labelled, LabelUnit]:
    """From a row's two cells. The tags of bytes may be one text, with a character for each."""
    text, tags = listed(text), listed(tags, numbers_too=True)
    if not isinstance(tags, str | list):
        raise BLTError(
            "the tags are missing." if is_empty(tags) else f"expected a list of tags, not {tags!r:.40}."
        )
    if isinstance(text, list):
        require(
            isinstance(tags, list) or not text,
            f"expected a list of tags, one for each word, not {tags!r:.40}.",
        )
        require(len(tags) == len(text), f"there are {len(text):,} words and {len(tags):,} tags.")
        return of_words([*map(bytes_of, text)], [*map(name_of, tags)]), "word"
    data = bytes_of(text)
    require(
        len(tags) == len(data),
        f"there are {len(data):,} bytes and {len(tags):,} tags. To tag words, give them as a list.",
    )
    return of_bytes(data, list(tags) if isinstance(tags, str) else [*map(name_of, tags)]), "byte"


def listed(cell: object, numbers_too: bool = False) -> object:
    """From a list as a CSV file holds it."""
    if not (
        isinstance(cell, str) and re.fullmatch(rf"\[(['\"{'0-9-' * numbers_too}].*)?\]", cell, re.DOTALL)
    ):
        return cell
    try:
        return json.loads(cell)
    except (ValueError, RecursionError):
        raise BLTError(
            f"{cell!r:.40} is not a JSON list. Save the lists as JSON, with double quotes."
        ) from None


def within(document: Document, size: int, unit: LabelUnit) -> Labelled:
    """Its start, of at most `size` bytes. Words stay whole."""
    if unit == "text":
        return of_words([bytes(document.data[:size])], [document.labels[0].name])
    labels = [each for each in document.labels if each.stop <= size]
    return Labelled.of(document.data[: labels[-1].stop if labels else 0], labels)
