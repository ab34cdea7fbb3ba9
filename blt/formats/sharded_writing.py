"""Writes a model folder from sharded weights. Each rank puts its own rows in their place in the one file."""

import json
import math
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save
from torch import Tensor

from blt.distributed import ranks
from blt.distributed.mesh import Mesh
from blt.distributed.sharding import held_rows, is_first_copy, local
from blt.files import atomic_folder, flush_to_disk, write_error, write_record
from blt.formats.checksums import BLANK, fill_in_checksum
from blt.formats.folder import write_tensors


def write_model_together(
    folder: Path, description: dict[str, Any], tensors: Mapping[str, Tensor], mesh: Mesh | None
) -> None:
    """All ranks must call this. An earlier model in `folder` can be loaded until the new one replaces it."""
    with ExitStack() as scope:
        draft = ranks.on_first(lambda: scope.enter_context(atomic_folder(folder, file_by_file=True)))
        ranks.on_first(lambda: write_record(draft / "config.json", description))
        if mesh:
            _write_rows(draft / "model.safetensors", tensors, mesh)
            ranks.on_first(lambda: fill_in_checksum(draft / "model.safetensors"))
        else:
            write_tensors(draft, tensors)
        ranks.on_first(scope.close)


def _write_rows(file: Path, tensors: Mapping[str, Tensor], mesh: Mesh) -> None:
    header, starts = _layout(tensors)
    ranks.on_first(lambda: file.write_bytes(header))
    # Nodes take turns: on a network disk, two that write to one page at once can undo each other's bytes.
    for node in range(mesh.topology.nodes):
        failure = None
        if node == ranks.rank() // mesh.topology.per_node:
            try:
                _write_own_rows(file, tensors, starts)
            except OSError as error:
                failure = write_error(file, error)
        if failure := next(filter(None, ranks.gathered(failure)), None):
            raise failure


def _write_own_rows(file: Path, tensors: Mapping[str, Tensor], starts: Mapping[str, int]) -> None:
    with file.open("rb+") as stream:
        for name, tensor in tensors.items():
            if is_first_copy(tensor):
                row_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
                stream.seek(starts[name] + held_rows(tensor).start * row_bytes)
                stream.write(local(tensor).detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    flush_to_disk(file)


def _layout(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """A safetensors header, and where in the file each tensor starts. The library writes whole tensors only."""
    entries: dict[str, Any] = {}
    end = 0
    # The widest types come first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])):
        offsets = [end, end := end + tensor.numel() * tensor.element_size()]
        entries[name] = {"dtype": _type_name(tensor.dtype), "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps({"__metadata__": BLANK} | entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}


def _type_name(dtype: torch.dtype) -> str:
    return str(json.loads(save({"empty": torch.empty(0, dtype=dtype)})[8:])["empty"]["dtype"])
