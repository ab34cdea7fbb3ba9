"""Writes that a kill or a full disk cannot leave half done, and the keys that name stored things."""

import hashlib
import json
import os
import shutil
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from blt.errors import BLTError, first_line

OUTPUTS = Path("outputs")
_CHECKSUM = "crc32"
# Locks that this job has lost while it held them. Another job may be working in those folders now.
lost_locks: set[Path] = set()


def require_locks() -> None:
    for lock in tuple(lost_locks):
        raise BLTError(
            f"This job has lost its lock, {lock}, so it stops and saves nothing.\n"
            "If no other job has taken over, run the command again."
        )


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
    require_locks()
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
    require_locks()
    draft = target.with_name(f".{target.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        flush_to_disk(draft)
        require_locks()
        if file_by_file and target.exists():
            for file in sorted(draft.iterdir(), key=lambda file: file.suffix == ".json"):
                file.replace(target / file.name)
        else:
            draft.replace(target)
    finally:
        if not lost_locks:
            shutil.rmtree(draft, ignore_errors=True)


def write_json(path: Path, data: object) -> None:
    with atomic_file(path) as draft:
        draft.write_text(json.dumps(data, indent=2) + "\n", encoding="utf-8")
        flush_to_disk(draft)


def write_record(path: Path, data: dict[str, Any]) -> None:
    """JSON that we read back, with a checksum."""
    write_json(path, data | {_CHECKSUM: _checksum(data)})


def _checksum(data: dict[str, Any]) -> int:
    """Of the values, so that it survives an editor's layout, order and spelling of numbers."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    return zlib.crc32(json.dumps(json.loads(json.dumps(data), parse_float=number), sort_keys=True).encode())


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise BLTError(f"{path} is missing.") from None
    except (ValueError, RecursionError) as error:
        raise BLTError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(data, dict):
        raise BLTError(f"{path} must hold a JSON object.")
    if _CHECKSUM in data and data.pop(_CHECKSUM) != _checksum(data):
        raise BLTError(
            f"{path} is damaged: its values do not match their checksum.\n"
            f'Restore it from a copy; or if you have changed it on purpose, remove its "{_CHECKSUM}".'
        )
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
