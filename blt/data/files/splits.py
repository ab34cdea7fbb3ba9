"""Sorts a folder's files into the splits that their names give."""

import re
from collections.abc import Sequence
from os.path import commonpath
from pathlib import Path
from typing import NamedTuple

from blt.data.config import TABLES, Source
from blt.data.files.compression import content_suffix
from blt.data.files.reading import format_of


def _word(choices: str) -> re.Pattern[str]:
    return re.compile(f"(?<![a-z])({choices})(set|data)?(?![a-z])")


_TRAIN = _word("train|training")
_VALID = _word("valid|validation|val|dev|eval|evaluation|heldout|holdout")
_TEST = _word("test|testing")
_ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|citation|notice|changelog)(\.(md|txt|rst|cff))?|dataset_infos?\.json"
)


class Splits(NamedTuple):
    train: list[Path]
    valid: list[Path]
    unused: list[Path]  # The test split, and notes on the data.


def named_splits(files: Sequence[Path], source: Source) -> Splits:
    """Source code and prose use these words too. So they count where most of the rest is named train, or in data files."""
    if len(files) < 2 or not source.named_splits or source.as_before:
        return Splits([*files], [], [])
    start = len(commonpath(files)) + 1
    names = {file: re.sub("(?<=[a-z])(?=[A-Z])", "_", str(file)[start:]).lower() for file in files}
    named = {file for file, name in names.items() if _split_of(name) in (_VALID, _TEST)}
    notes = {file for file in files if _ABOUT_THE_DATA.fullmatch(file.name.lower())}
    if not (named or notes):
        return Splits([*files], [], [])
    rest = {file: file.stat().st_size for file in files if file not in named and file not in notes}

    def is_most(chosen: list[Path]) -> bool:
        return bool(chosen) and 2 * sum(rest[file] for file in chosen) >= sum(rest.values())

    has_train = is_most([file for file in rest if _split_of(names[file]) is _TRAIN])
    if not has_train:
        named = {file for file in named if _is_data(file, names[file], source)} if rest else set()
    if not (has_train or is_most([file for file in rest if format_of(file, source) not in ("text", "raw")])):
        notes = set()
    valid = {file for file in named - notes if _split_of(names[file]) is _VALID}
    return Splits(sorted({*files} - named - notes), sorted(valid), sorted((named | notes) - valid))


def _split_of(name: str) -> re.Pattern[str] | None:
    """The first folder or file name with just one of the words decides, as in train/driving_test.txt."""
    for part in Path(name).parts:
        if len(found := [word for word in (_TRAIN, _VALID, _TEST) if word.search(part)]) == 1:
            return found[0]
    return None


def _is_data(file: Path, name: str, source: Source) -> bool:
    stem, form = name.partition(".")[0], format_of(file, source)
    if form in ("text", "raw", "json"):  # A project's own files are often JSON.
        is_bare = _VALID.fullmatch(stem) or _TEST.fullmatch(stem)
        return bool(is_bare) and (form in TABLES or content_suffix(file) in (".txt", ".raw", ".bin", ""))
    return True
