"""Reads weights piece by piece, so that loading takes little more memory than the weights themselves."""

import pickle
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from blt.errors import BLTError, first_line, require
from blt.files import read_json
from blt.formats.checksums import check_undamaged

# Pages of a mapped file stay resident until it is closed, so it is reopened after this many values.
_VALUES_A_MAPPING = 2**24


class Tensors(Protocol):
    folder: Path
    shapes: dict[str, tuple[int, ...]]

    def read(self, name: str, rows: slice = ...) -> Tensor: ...

    def close(self) -> None: ...

    def was_replaced(self) -> bool:
        """Since the last call."""


class TensorFiles:
    """The tensors of a folder: model.safetensors, its shards, or consolidated.pth. Or of a Lightning checkpoint."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._path: Path | None = None
        self._tensors: Any = None
        self._values_read = 0
        self.files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in _weight_files(folder):
            self._open(path, checks=True)
            for name in self._names():
                self.files[name] = path
                self.shapes[name] = self._shape(name)
        self.close()
        self._versions = self._current_versions()

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        if self.files[name] != self._path or self._values_read >= _VALUES_A_MAPPING:
            self._open(self.files[name])
        stored = self._tensors[name] if isinstance(self._tensors, dict) else self._tensors.get_slice(name)
        tensor: Tensor = stored[rows] if self.shapes[name] else stored[...]
        self._values_read += tensor.numel()
        return tensor

    def close(self) -> None:
        self._path = self._tensors = None

    def was_replaced(self) -> bool:
        """Since the last call. A run replaces the weights of its best model while others may be reading them."""
        before, self._versions = self._versions, self._current_versions()
        return before != self._versions

    def _current_versions(self) -> set[tuple[int, int]]:
        return {(status.st_ino, status.st_mtime_ns) for status in map(Path.stat, set(self.files.values()))}

    def _names(self) -> list[str]:
        return list(self._tensors.keys())

    def _shape(self, name: str) -> tuple[int, ...]:
        if isinstance(self._tensors, dict):
            return tuple(self._tensors[name].shape)
        return tuple(self._tensors.get_slice(name).get_shape())

    def _open(self, path: Path, checks: bool = False) -> None:
        self.close()
        try:
            if checks:
                check_undamaged(path)
            if path.suffix == ".safetensors":
                self._tensors = safe_open(path, "pt")
            else:
                stored = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
                self._tensors = stored.get("blt_tensors") or stored.get("model", stored)
        except pickle.UnpicklingError:
            raise BLTError(f"{path} holds more than tensors, and unpickling it could run code.") from None
        except (SafetensorError, RuntimeError, OSError) as error:
            raise BLTError(f"{path} is missing, truncated or damaged: {first_line(error)}") from None
        self._path, self._values_read = path, 0


def _weight_files(folder: Path) -> list[Path]:
    if folder.is_file():
        return [folder]
    if (index := folder / "model.safetensors.index.json").exists():
        require(isinstance(files := read_json(index).get("weight_map"), dict), f"{index} has no weight_map.")
        return [folder / name for name in sorted({*map(str, dict(files or {}).values())})]
    for name in ("model.safetensors", "consolidated.pth"):
        if (folder / name).exists():
            return [folder / name]
    raise BLTError(f"{folder} has no weights: model.safetensors is missing.")


class Piece(NamedTuple):
    """Rows of a stored tensor. One of our weights is one or more pieces, end to end."""

    name: str
    rows: int | None = None  # By default, as many as our weight has.
    start: int = 0
    stored_rows: int | None = None  # If the stored tensor has more rows than this piece.


Naming = Callable[[str], list[Piece]]


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Its weights and persistent buffers. One that layers share is listed once, under its first name."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, value in module.state_dict(keep_vars=True).items():
        require(isinstance(value, Tensor), f"{name} cannot be saved: keep state in parameters and buffers.")
        first_names.setdefault(id(value), (name, value))
    return {name: value.detach() for name, value in first_names.values()}


class Weights:
    """A module's weights in some layout. Names and shapes are checked here, before anything is read."""

    def __init__(self, files: Tensors, module: nn.Module, naming: Naming) -> None:
        self.files = files
        self.expected: Mapping[str, Tensor] = stored_tensors(module)
        self.pieces = {name: naming(name) for name in self.expected}
        for name, pieces in self.pieces.items():
            shape = tuple(self.expected[name].shape)
            for piece in pieces:
                require(piece.name in files.shapes, f"{files.folder}: the tensor {piece.name} is missing.")
                wanted = (piece.stored_rows or piece.rows or shape[0], *shape[1:]) if shape else ()
                require(
                    files.shapes[piece.name] == wanted,
                    f"{files.folder}: {piece.name} has shape {files.shapes[piece.name]}, "
                    f"but the config calls for {wanted}.",
                )

    @property
    def stored_names(self) -> set[str]:
        return {piece.name for pieces in self.pieces.values() for piece in pieces}

    def items(
        self, device: torch.device, dtype: torch.dtype, rows: Mapping[str, slice] | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Of the weights named in `rows`, only those rows.

        If the files are replaced meanwhile, all come again, and the later values are the right ones.
        """
        self.files.was_replaced()
        while True:
            for name in self.expected:
                yield name, self._read(name, (rows or {}).get(name, slice(None)), device, dtype)
            self.files.close()
            if not self.files.was_replaced():
                return

    def _read(self, name: str, rows: slice, device: torch.device, dtype: torch.dtype) -> Tensor:
        like = self.expected[name]
        dtype = dtype if like.is_floating_point() else like.dtype
        if not like.ndim or not like.numel():
            value = torch.empty(like.shape, device=device, dtype=dtype)
            return value.copy_(self.files.read(self.pieces[name][0].name))
        start, stop, _ = rows.indices(len(like))
        value = torch.empty(stop - start, *like.shape[1:], device=device, dtype=dtype)
        step, end = max(_VALUES_A_MAPPING * len(like) // like.numel(), 1), 0
        for piece in self.pieces[name]:
            begin, end = end, end + (piece.rows or len(like))
            for first in range(max(begin, start), min(end, stop), step):
                part, stored = (
                    value[first - start : min(first + step, end) - start],
                    piece.start + first - begin,
                )
                part.copy_(self.files.read(piece.name, slice(stored, stored + len(part))))
                require(
                    not part.is_floating_point()
                    or not part.sum(dtype=torch.float32).isnan()
                    or not part.isnan().any(),
                    f"{self.files.folder}: {piece.name} holds NaN, so the model is damaged or has diverged.",
                )
        return value


def refuse_extra_tensors(*weights: Weights, but_for: tuple[str, ...] = ()) -> None:
    files, used = weights[0].files, {name for each in weights for name in each.stored_names}
    extra = sorted(name for name in files.shapes.keys() - used if not name.endswith(but_for))
    require(
        not extra, f"{files.folder} holds tensors that its config has no place for: {', '.join(extra[:3])}"
    )
