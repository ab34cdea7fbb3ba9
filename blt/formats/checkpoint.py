"""A run's checkpoints as files: listing them, checking them, and reading their weights without any ranks."""

import io
import os
import pickle
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from blt.errors import BLTError, first_line
from blt.io.files import check_version, read_json

FORMAT_VERSION = 1
_AVERAGE = ".average"


class DamagedCheckpoint(BLTError):
    pass


def checkpoint_name(step: int) -> str:
    return f"step_{step:08d}.ckpt"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("step_"))


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first. A checkpoint has its name only while it is whole."""
    return sorted(
        (each for each in run.glob("checkpoints/step_*.ckpt") if each.stem[5:].isdigit()), key=step_of
    )


def checksum(stream: IO[bytes]) -> int:
    value = 0
    while chunk := stream.read(2**22):
        value = zlib.crc32(chunk, value)
    return value


def checksums_of(files: Iterable[Path]) -> dict[str, int]:
    sums = {}
    for file in files:
        with file.open("rb") as stream:
            sums[file.name] = checksum(stream)
    return sums


def read_progress(checkpoint: Path) -> dict[str, Any]:
    """Its step, totals and checksums. The first release wrote no checksums."""
    try:
        progress = read_json(checkpoint / "progress.json")
    except BLTError as error:
        raise DamagedCheckpoint(str(error)) from None
    check_version(progress, FORMAT_VERSION, checkpoint / "progress.json")
    return progress


def damaged_files(checkpoint: Path, expected: dict[str, int]) -> list[str]:
    found = checksums_of(checkpoint / name for name in expected if (checkpoint / name).is_file())
    return [name for name in expected if found.get(name) != expected[name]]


class _IndexUnpickler(pickle.Unpickler):
    """torch writes a checkpoint's index as a pickle. This builds its few classes, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        is_index = (
            module == "torch.distributed.checkpoint.metadata" and name[:1].isupper() and "." not in name
        )
        is_dtype = module == "torch" and isinstance(getattr(torch, name, None), torch.dtype)
        others = {
            ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"),
            ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
            ("torch.serialization", "_get_layout"),
            ("torch", "Size"),
        }
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path
        if is_index or is_dtype or (module, name) in others:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module}.{name}")


class CheckpointTensors:
    """The model's tensors, averaged if the run averages them.

    All files are opened at once, so the run may delete the checkpoint while it is being read.
    """

    def __init__(self, checkpoint: Path) -> None:
        self.folder, self.progress = checkpoint, read_progress(checkpoint)
        self._streams: dict[str, IO[bytes]] = {}
        try:
            self._open(checkpoint / ".metadata")
            index = _IndexUnpickler(self._streams[".metadata"]).load()
            for name in {place.relative_path for place in index.storage_data.values()}:
                self._open(checkpoint / Path(name).name)
        except (OSError, pickle.UnpicklingError, EOFError, ValueError, AttributeError) as error:
            raise DamagedCheckpoint(f"{checkpoint} is damaged or gone: {first_line(error)}") from None
        self._places = {
            (key.fqn, tuple(key.offset or ())): place for key, place in index.storage_data.items()
        }
        stored = index.state_dict_metadata
        self._names = {name: name for name in stored if name.startswith("model.")}
        for name in self._names:
            if (average := f"optimizer.{name.removeprefix('model.')}{_AVERAGE}") in stored:
                self._names[name] = average
        self._entries = {name: stored[kept] for name, kept in self._names.items()}
        self.shapes = {name: tuple(entry.size) for name, entry in self._entries.items()}
        self._latest: tuple[object, Tensor] | None = None

    def _open(self, file: Path) -> None:
        stream = self._streams[file.name] = file.open("rb")
        if (expected := self.progress.get("checksums", {}).get(file.name)) is not None:
            if checksum(stream) != expected:
                raise ValueError(f"{file.name} does not match its checksum")
            stream.seek(0)

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Ranks hold a tensor in runs of whole rows."""
        chunks = sorted(self._entries[name].chunks, key=lambda chunk: tuple(chunk.offsets))
        if not self.shapes[name] or not all(self.shapes[name]):
            return self._chunk(name, tuple(chunks[0].offsets))
        start, stop, _ = rows.indices(self.shapes[name][0])
        spans = ((chunk.offsets[0], chunk.sizes[0], tuple(chunk.offsets)) for chunk in chunks)
        return torch.cat(
            [
                self._chunk(name, offsets)[max(start - first, 0) : stop - first]
                for first, size, offsets in spans
                if size and first < stop and start < first + size
            ]
        )

    def _chunk(self, name: str, offsets: tuple[int, ...]) -> Tensor:
        key = (self._names[name], offsets)
        if self._latest is None or self._latest[0] != key:
            place = self._places[key]
            stream = self._streams[Path(place.relative_path).name]
            stream.seek(place.offset, os.SEEK_SET)
            try:
                self._latest = (
                    key,
                    torch.load(io.BytesIO(stream.read(place.length)), "cpu", weights_only=True),
                )
            except (RuntimeError, pickle.UnpicklingError, EOFError) as error:
                raise DamagedCheckpoint(f"{self.folder} is damaged: {first_line(error)}") from None
        return self._latest[1]

    def close(self) -> None:
        self._latest = None

    def was_replaced(self) -> bool:
        return False

    def __del__(self) -> None:
        for stream in getattr(self, "_streams", {}).values():
            stream.close()
