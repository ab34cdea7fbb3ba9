"""`blt predict`: labels for the texts of a file, as a line of JSON for each."""

import json
import logging
import sys
from codecs import BOM_UTF8
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import islice
from pathlib import Path
from typing import ClassVar, NamedTuple

from blt.batch import to_bytes
from blt.cli.jobs import single_request
from blt.cli.model_keys import ModelKeys, with_the_runs_labels
from blt.config.schema import parse
from blt.data.build import StoreBuilder
from blt.data.config import TABLES, DataConfig, Source
from blt.data.files.formats import format_of, read_file
from blt.data.labels import of_words, within, words_of
from blt.errors import require
from blt.inference.labels import required_head
from blt.inference.language_model import LanguageModel
from blt.io.files import atomic_file

log = logging.getLogger(__name__)

_TEXTS_AT_ONCE = 512


@dataclass(frozen=True, kw_only=True)
class PredictConfig(ModelKeys):
    data: DataConfig
    text: str | None
    probabilities: bool
    output: Path | None


@dataclass(frozen=True)
class _Unlabelled(Source):
    reads_labels: ClassVar[bool] = False


def main(arguments: Sequence[str]) -> None:
    config = parse(PredictConfig, single_request("predict", arguments, verbatim=("text",)).values)
    require((config.text is None) != (config.data.path is None), 'Give text="…" or data.path=FILE.')
    output = config.output and config.output.expanduser()
    require(not (output and output.exists()), f"{output} exists already. Name a new file.")
    lm = config.load(name := config.model_name())
    lines = _lines(lm, _inputs(config, name, lm), config.probabilities)
    if output is None:
        sys.stdout.writelines(lines)
        return
    with atomic_file(output) as draft, draft.open("w") as stream:
        stream.writelines(lines)
    log.info(f"Written to {output}")


class _Input(NamedTuple):
    line: int
    text: str | list[str]


def _inputs(config: PredictConfig, model: str, lm: LanguageModel) -> Iterator[_Input]:
    unit, most = required_head(lm.model).unit, lm.model.config.context - 1
    data = with_the_runs_labels(config.data, model, unit)
    files = StoreBuilder(Path(".cache")).files(data) if config.text is None else [None]
    for file in files:
        for line, text in _texts(file, config.data, data) if file else [(1, config.text or "")]:
            words = text if isinstance(text, list) else text.split() if unit == "word" else [text]
            document = of_words([*map(to_bytes, words)], [""] * len(words))
            if (size := len(document.data)) > most:
                fact = f"{f'{file}:{line}' if file else 'The text'} has {size:,} bytes, and the context holds {most:,}."
                require(
                    data.long_texts != "refuse",
                    f"{fact} Add context={size // 2 * 2 + 2}, or set data.long_texts=cut or skip.",
                )
                log.warning(f"Warning: {fact} It is {'cut' if data.long_texts == 'cut' else 'skipped'}.")
                if data.long_texts == "skip":
                    continue
                words = _decoded(words_of(within(document, most, "word" if unit == "word" else "text")))
            yield _Input(line, words if unit == "word" or isinstance(text, list) else words[0])


def _texts(file: Path, typed: DataConfig, labelled: DataConfig) -> Iterator[tuple[int, str | list[str]]]:
    """Each line of a plain file, and each record of any other."""
    form = format_of(file, typed)
    source = _Unlabelled(**{each.name: getattr(labelled, each.name) for each in fields(Source)})
    for number, record in enumerate(read_file(file, source if form in TABLES else typed), 1):
        require(not record.broken or source.skip_broken, record.broken)
        if record.broken:
            log.warning(f"Warning: skipped {record.broken}")
        elif record.labelled:
            yield record.place, _decoded(words_of(record.labelled))
        elif form == "text" and not typed.splits_text:
            yield from enumerate(_decoded(b"".join(record.chunks).removeprefix(BOM_UTF8).splitlines()), 1)
        else:
            yield record.place or number, _decoded([b"".join(record.chunks)])[0]


def _decoded(texts: Sequence[bytes]) -> list[str]:
    return [each.decode(errors="surrogateescape") for each in texts]


def _lines(lm: LanguageModel, inputs: Iterator[_Input], probabilities: bool) -> Iterator[str]:
    """JSON's escapes keep control codes out of a terminal."""
    while group := list(islice(inputs, _TEXTS_AT_ONCE)):
        results = lm.predict([each.text for each in group], probabilities=probabilities)
        for (line, text), found in zip(group, results, strict=True):
            is_one, more = not isinstance(found, list), {"probabilities": found} if probabilities else {}
            if probabilities:
                found = next(iter(found)) if is_one else [next(iter(each)) for each in found]
            own = {
                "line": line,
                "words" if isinstance(text, list) else "text": text,
                "label" if is_one else "tags": found,
            }
            yield json.dumps(own | more) + "\n"
