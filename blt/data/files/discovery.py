"""Finds the files that a path names, and sorts them into the splits that their names give."""

import logging
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from itertools import chain
from os.path import commonpath
from pathlib import Path
from typing import NamedTuple

from blt.data.config import TABLES, Source
from blt.data.files.formats import format_of
from blt.data.files.opened import content_suffix
from blt.errors import require
from blt.io.files import read_json

log = logging.getLogger(__name__)

_NOT_LIBRARY_CODE = {"site-packages", "dist-packages", "test", "tests", "idlelib", "lib2to3", "encodings"}
# The files by which a run's, a sweep's or a model's folder is known.
_SIGNS_OF_OUTPUT = (
    ("run.json", "config.yaml"),
    ("run.json", ".lock"),
    ("multirun.yaml",),
    ("config.json", "model.safetensors"),
)
FileIdentity = tuple[str, int, int, int]


def find_files(path: str | None, own_folders: Sequence[Path] = ()) -> list[Path]:
    """The files of a file, folder or glob, sorted and each once. With no path, the standard library's source.

    A search does not enter `own_folders`, or the folder of a run.
    """
    if path is None:
        library = _Search(skipped_names=frozenset(_NOT_LIBRARY_CODE))
        return sorted(
            file for file in library.files(Path(sysconfig.get_path("stdlib"))) if file.suffix == ".py"
        )
    search = _Search(frozenset(each.resolve() for each in own_folders))
    named = Path(path).expanduser().absolute()
    matches = list(search.matches(Path(named.anchor), named.parts[1:]))
    require(matches, f"No such file or folder: {path}")
    files: dict[str, Path] = {}
    found = {file for match in matches for file in search.files(match)}
    for file in sorted(
        found, key=lambda file: (os.path.realpath(file) != str(file), file.is_symlink(), file)
    ):
        files.setdefault(os.path.realpath(file), file)
    require(files, f"There are no files in {path}")
    return sorted(files.values())


@dataclass(frozen=True)
class _Search:
    own_folders: frozenset[Path] = frozenset()
    skipped_names: frozenset[str] = frozenset()

    def matches(self, base: Path, parts: Sequence[str]) -> Iterator[Path]:
        """Unlike in `glob`, a name that exists is no pattern, and `**` ends where links form a loop."""
        if not parts:
            yield base
        elif parts[0] == "**" and base.is_dir():
            for folder, _ in self._walk(base, set()) if parts[1:] else [(base, None)]:
                yield from self.matches(folder, parts[1:])
        elif os.path.lexists(base / parts[0]):
            yield from self.matches(base / parts[0], parts[1:])
        elif base.is_dir() and set(parts[0]) & set("*?["):
            for entry in self._visible(base.iterdir(), hidden=parts[0].startswith(".")):
                # A pattern that goes on into a run's folder means something in it.
                if fnmatch(entry.name, parts[0]) and (parts[1:] or not _is_output(entry)):
                    yield from self.matches(entry, parts[1:])

    def files(self, match: Path) -> Iterable[Path]:
        return (
            [file for _, files in self._walk(match, set()) for file in files] if match.is_dir() else [match]
        )

    def _walk(self, folder: Path, seen: set[Path]) -> Iterator[tuple[Path, list[Path]]]:
        if (real := folder.resolve()) not in seen:
            seen.add(real)
            entries = self._visible(_saved_dataset(folder) or folder.iterdir())
            is_folder = {entry: entry.is_dir() for entry in entries if not _is_output(entry)}
            yield folder, [entry for entry in is_folder if not is_folder[entry]]
            for entry in sorted(filter(is_folder.get, is_folder), key=Path.is_symlink):
                yield from self._walk(entry, seen)

    def _visible(self, entries: Iterable[Path], hidden: bool = False) -> list[Path]:
        return sorted(
            each for each in entries if (hidden or each.name[0] != ".") and not self._is_skipped(each)
        )

    def _is_skipped(self, entry: Path) -> bool:
        return entry.is_dir() and (entry.name in self.skipped_names or entry.resolve() in self.own_folders)


def _is_output(entry: Path) -> bool:
    if entry.is_dir() and any(all((entry / name).exists() for name in signs) for signs in _SIGNS_OF_OUTPUT):
        log.info(f"{entry} holds a run or a model, and is not read as data.")
        return True
    return False


def _saved_dataset(folder: Path) -> list[Path]:
    """The data in a folder that `save_to_disk` of the datasets library wrote."""
    if (folder / "dataset_dict.json").exists():
        splits = read_json(folder / "dataset_dict.json").get("splits", [])
        require(
            "train" in splits or len(splits) == 1,
            f"{folder} holds the splits {', '.join(splits)}. Name the folder of one.",
        )
        if len(splits) > 1:
            log.info(f"{folder} holds the splits {', '.join(splits)}, and only train is read.")
        return [folder / ("train" if len(splits) > 1 else splits[0])]
    if (folder / "dataset_info.json").exists() and (folder / "state.json").exists():
        return [folder / each["filename"] for each in read_json(folder / "state.json").get("_data_files", [])]
    return []


def is_excluded(file: Path, pattern: str, path: str | None) -> bool:
    """The pattern may match the file, or a folder between it and the `path` that was searched."""
    start = Path(path or sysconfig.get_path("stdlib")).expanduser().absolute()
    places = [file, *(each for each in file.parents if not start.is_relative_to(each))]
    pattern = str(Path(pattern.removeprefix("**/")).expanduser())
    return any(
        str(each).endswith(os.sep + pattern) or each.match(pattern) or each == Path(pattern).absolute()
        for each in places
    )


def file_identity(file: Path) -> FileIdentity:
    """Changes whenever the content does: unlike mtime, ctime cannot be set back."""
    require(file.is_file(), f"{file} is not a regular file: is it a pipe, or a broken link?")
    status = file.stat()
    return str(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns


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


def joined(parts: Sequence[Splits]) -> Splits:
    """Of a list's paths, in their order and each file once. What one path trains on, no other keeps out."""
    if len(parts) == 1:
        return parts[0]
    splits, seen = Splits([], [], []), set()
    for files, *own in zip(splits, *parts, strict=True):
        for file in chain(*own):
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                files.append(file)
    return splits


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
