"""A model on disk. Its weights are checked and read piece by piece, so loading takes little more memory than they do."""

import pickle
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple, Protocol, Self, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from blt.errors import BLTError, first_line, require
from blt.io.files import read_json
from blt.models.base import Model, ModelConfig
from blt.models.build import cast, skeleton
from blt.nn.int8 import to_int8
from blt.patching.base import Patcher
from blt.patching.entropy_model import EntropyPass, EntropySource, entropy_source

# For a safetensors header. The checksum is of the file while these zeros stand in its place.
BLANK = {"crc32": "00000000"}
_FIELD = re.compile(rb'"__metadata__":\{[^{}]*"crc32":"(.{8})"', re.DOTALL)
# Pages of a mapped file stay resident until it is closed, so it is reopened after this many values.
_VALUES_A_MAPPING = 2**24
M = TypeVar("M", bound=nn.Module)


def _sums(stream: IO[bytes]) -> tuple[int, bytes, bytes] | None:
    """Where the checksum stands, what it is, and what it should be."""
    start = stream.read(256)
    if not (field := _FIELD.search(start)):
        return None
    value = zlib.crc32(start[: field.start(1)] + BLANK["crc32"].encode() + start[field.end(1) :])
    while chunk := stream.read(2**22):
        value = zlib.crc32(chunk, value)
    return field.start(1), field[1], b"%08x" % value


def fill_in_checksum(file: Path) -> None:
    with file.open("rb+") as stream:
        # The library writes the keys of the metadata in any order, and equal weights should give equal files.
        start, pair = stream.read(256), (b'"format":"pt"', b'"crc32":"00000000"')
        stream.seek(0)
        stream.write(start.replace(b",".join(pair), b",".join(pair[::-1])))
        stream.seek(0)
        sums = _sums(stream)
        assert sums, "it was written with BLANK as its metadata"
        stream.seek(sums[0])
        stream.write(sums[2])


def check_undamaged(file: Path) -> None:
    """A file that has no checksum passes. One command opens a file many times, and reads it whole once."""
    status = file.stat()
    if not _is_whole(file, status.st_ino, status.st_size, status.st_ctime_ns):
        raise BLTError(
            f"{file} is truncated or damaged: it does not match its checksum. Restore it from a copy."
        )


@lru_cache(maxsize=256)
def _is_whole(file: Path, *_version: int) -> bool:
    if file.suffix == ".safetensors":
        with file.open("rb") as stream:
            return (sums := _sums(stream)) is None or sums[1] == sums[2]
    try:
        # torch writes a zip archive, and does not check it.
        with zipfile.ZipFile(file) as archive:
            return not any(each.CRC for each in archive.infolist()) or archive.testzip() is None
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError, RuntimeError, OSError, zlib.error):
        return False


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
        self,
        device: torch.device,
        dtype: torch.dtype,
        rows: Mapping[str, slice] | None = None,
        names: Iterable[str] = (),
    ) -> Iterator[tuple[str, Tensor]]:
        """All, or those in `names`. Of the weights named in `rows`, only those rows.

        If the files are replaced meanwhile, all come again, and the later values are the right ones.
        """
        for _ in self.readings():
            for name in names or self.expected:
                yield name, self.read(name, (rows or {}).get(name, slice(None)), device, dtype)

    def readings(self) -> Iterator[None]:
        """Yields again if the files were replaced while the caller read them."""
        self.files.was_replaced()
        while True:
            yield
            self.files.close()
            if not self.files.was_replaced():
                return

    def read(self, name: str, rows: slice, device: torch.device, dtype: torch.dtype) -> Tensor:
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


# By name, the arguments of the linear layers that were attached to a model after it was built.
Heads = Mapping[str, Mapping[str, Any]]


def with_heads(model: Model, heads: Heads) -> Model:
    for name, arguments in heads.items():
        model.add_module(name, nn.Linear(**arguments, device="meta"))
    return model


def with_tensors(module: M, tensors: Mapping[str, Tensor]) -> M:
    """Takes them as they are, with no copy. Layers that shared a tensor still do."""
    held = module.state_dict(keep_vars=True)
    new = {
        id(held[name]): nn.Parameter(value, requires_grad=False)
        if isinstance(held[name], nn.Parameter)
        else value
        for name, value in tensors.items()
    }
    module.load_state_dict({name: new[id(old)] for name, old in held.items()}, assign=True)
    return module


def filled(module: M, weights: Weights, device: torch.device, dtype: torch.dtype) -> M:
    with_tensors(module, dict(weights.items(device, dtype))).to(device)
    cast(module, dtype)  # Buffers that are not saved have the values that the constructor gave them.
    return module.eval()


@dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    weights: Weights
    patcher: tuple[Patcher, Weights | None] | None = None  # With no weights if it has its values already.
    patch_size: float | None = None  # In training.
    seed: int = 0  # That the model was built with.
    step: int | None = None  # Of a checkpoint, or of a run's best model.
    heads: Heads = field(default_factory=dict)

    def with_context(self, context: int | None) -> Self:
        return self if context is None else replace(self, config=self.config.with_context(context))

    def load_model(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Model:
        return (
            self._in_int8() if dtype == torch.int8 else filled(self.skeleton(), self.weights, device, dtype)
        )

    def _in_int8(self) -> Model:
        """Large weights are read and rounded a few rows at a time."""
        weights, cpu = self.weights, torch.device("cpu")
        for _ in weights.readings():
            model = self.skeleton()
            to_int8(model, partial(weights.read, device=cpu, dtype=torch.float32), model.decides_patches)
            tensors = stored_tensors(model)
            for name in tensors.keys() & weights.expected.keys():
                tensors[name] = weights.read(name, slice(None), cpu, torch.float32)
        return with_tensors(model, tensors).eval()

    def skeleton(self) -> Model:
        return with_heads(skeleton(self.config, self.seed), self.heads)

    def load_patcher(self, device: torch.device) -> Patcher | None:
        """Always in fp32, so that the model's precision cannot move a boundary."""
        if self.patcher is None:
            return None
        patcher, weights = self.patcher
        return filled(patcher, weights, device, torch.float32) if weights else patcher.to(device).eval()

    def entropy_pass(self) -> EntropyPass | None:
        """That of its patcher, with no weights loaded."""
        return self.patcher[0].entropy_pass() if self.patcher else None

    def load_entropy_source(self, device: torch.device) -> EntropySource:
        """The entropy model inside a BLT, or else the model itself."""
        patcher = self.load_patcher(device)
        inner = patcher.entropy_pass() if patcher else None
        return inner.source if inner else entropy_source(self.load_model(device))
