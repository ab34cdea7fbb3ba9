"""Writes that a kill or a full disk cannot leave half done, and the keys that name stored things."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from blt.errors import BLTError, first_line

OUTPUTS = Path("outputs")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def write_error(path: Path, error: BaseException) -> OSError:
    """Libraries that write tensors report a full disk in words of their own."""
    causes, cause = [], error
    while cause is not None:
        causes.append(str(cause))
        cause = cause.__cause__ or cause.__context__  # type: ignore[assignment]
    if any(
        sign in text for text in causes for sign in ("No space left", "quota exceeded", "inline_container.cc")
    ):
        return OSError(
            f"Cannot write {path}: the disk is full (No space left on device).\nFree some, and resume."
        )
    return OSError(f"Cannot write {path}: {first_line(error)}")


def flush_to_disk(path: Path) -> None:
    """Without this, a power cut can keep a rename and lose the data."""
    for file in path.iterdir() if path.is_dir() else [path]:
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())


@contextmanager
def atomic_file(target: Path) -> Iterator[Path]:
    """Yields a path beside `target`, which takes its place if the block succeeds."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_folder(target: Path, file_by_file: bool = False) -> Iterator[Path]:
    """Yields an empty folder that becomes `target` if the block succeeds. One writer at a time.

    With `file_by_file`, `target` may exist and be in use. Its files are then replaced, the JSON ones last.
    """
    draft = target.with_name(f".{target.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        flush_to_disk(draft)
        if file_by_file and target.exists():
            for file in sorted(draft.iterdir(), key=lambda file: file.suffix == ".json"):
                file.replace(target / file.name)
        else:
            draft.replace(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def write_json(path: Path, data: object) -> None:
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")
        flush_to_disk(draft)


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise BLTError(f"{path} is missing.") from None
    except ValueError as error:
        raise BLTError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise BLTError(f"{path} must hold a JSON object.")
    return data


def check_version(data: dict[str, Any], newest: int, path: Path) -> None:
    version = data.get("format_version")
    if not isinstance(version, int):
        raise BLTError(f"{path} has no format_version, so it was not written by this package.")
    if version > newest:
        raise BLTError(
            f"{path} has format_version {version}, and this release reads up to {newest}. "
            "Upgrade byte-latent-transformer."
        )
