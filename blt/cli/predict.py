"""`blt predict`: labels for the texts of a file, as a line of JSON for each."""

import json
import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from blt.cli.jobs import single_request
from blt.cli.model_keys import ModelKeys, with_the_runs_columns
from blt.config.schema import parse
from blt.data.build import StoreBuilder
from blt.data.config import TABLES, DataConfig
from blt.data.files.formats import format_of, read_file
from blt.data.labels import words_of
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


def main(arguments: Sequence[str]) -> None:
    config = parse(PredictConfig, single_request("predict", arguments, verbatim=("text",)).values)
    require((config.text is None) != (config.data.path is None), 'Give text="…" or data.path=FILE.')
    output = config.output and config.output.expanduser()
    require(not (output and output.exists()), f"{output} exists already. Name a new file.")
    lm = config.load(name := config.model_name())
    unit = required_head(lm.model).unit
    texts: Iterator[Any] = iter([config.text]) if config.text is not None else _texts(config.data, name, unit)
    if unit == "word":
        texts = (each if isinstance(each, list) else each.split() for each in texts)
    lines = _lines(lm, texts, config.probabilities)
    if output is None:
        sys.stdout.writelines(lines)
        return
    with atomic_file(output) as draft, draft.open("w") as stream:
        stream.writelines(lines)
    log.info(f"Written to {output}")


def _texts(data: DataConfig, model: str, unit: str) -> Iterator[str | list[str]]:
    """Each line of a plain file, and each record of any other."""
    for file in StoreBuilder(Path(".cache")).files(data):
        form = format_of(file, data)
        source = with_the_runs_columns(data, model) if form in TABLES else data
        source = replace(source, label_column=None, tagged=unit == "word" and form in TABLES)
        if form == "text" and not source.splits_text:
            source = replace(source, documents="line")
        for record in read_file(file, source):
            require(not record.broken or source.skip_broken, record.broken)
            if record.broken:
                log.warning(f"Warning: skipped {record.broken}")
            elif record.labelled:
                yield [each.decode(errors="surrogateescape") for each in words_of(record.labelled)]
            else:
                text = b"".join(record.chunks).decode(errors="surrogateescape")
                yield text.rstrip("\r\n") if form == "text" else text


def _lines(lm: LanguageModel, texts: Iterator[Any], probabilities: bool) -> Iterator[str]:
    """JSON's escapes keep control codes out of a terminal."""
    while group := list(islice(texts, _TEXTS_AT_ONCE)):
        for text, found in zip(group, lm.predict(group, probabilities=probabilities), strict=True):
            is_one = not isinstance(found, list)
            line = {"words" if isinstance(text, list) else "text": text, "label" if is_one else "tags": found}
            if probabilities:
                likeliest = next(iter(found)) if is_one else [next(iter(each)) for each in found]
                line |= {"label" if is_one else "tags": likeliest, "probabilities": found}
            yield json.dumps(line) + "\n"
