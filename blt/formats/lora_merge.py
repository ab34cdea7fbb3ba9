"""Folds low-rank adapters into the weights that they adapt, so that what is saved or loaded is a plain model."""

from collections.abc import Container, Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from blt.distributed.sharding import local, whole
from blt.formats.weights import Tensors

ADAPTER = "trained"  # Its name in peft. Adapters of any other name are a user's, and stay as they are.
_BASE = ".base_layer"


def _factors(name: str) -> tuple[str, str]:
    layer = name.rpartition(_BASE)[0]
    return f"{layer}.lora_B.{ADAPTER}.weight", f"{layer}.lora_A.{ADAPTER}.weight"


def _is_adapted(name: str, names: Container[str]) -> bool:
    return _factors(name)[0] in names


def plain_names(names: Mapping[str, object]) -> dict[str, str]:
    """For each tensor of the plain model, its name among these."""
    return {
        name.replace(_BASE, "") if _is_adapted(name, names) else name: name
        for name in names
        if not name.endswith((f".lora_A.{ADAPTER}.weight", f".lora_B.{ADAPTER}.weight"))
    }


def _sum(base: Tensor, up: Tensor, down: Tensor, scale: float) -> Tensor:
    """In fp32, since bf16 would round much of a small update away."""
    with torch.autocast(base.device.type, enabled=False):
        return torch.addmm(base.float(), up.float(), down.float(), alpha=scale)


@torch.no_grad()
def merged(tensors: Mapping[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """If they are sharded, all ranks must call this."""
    result = {}
    for plain, name in plain_names(tensors).items():
        result[plain] = base = tensors[name]
        if plain != name and name.endswith(".weight"):
            up, down = (tensors[each] for each in _factors(name))
            scale = vars(model.get_submodule(plain.removesuffix(".weight")))["scaling"][ADAPTER]
            rows = _sum(local(base), local(up), whole(down), scale)
            result[plain] = (
                DTensor.from_local(
                    rows, base.device_mesh, base.placements, shape=base.shape, stride=base.stride()
                )
                if isinstance(base, DTensor)
                else rows.cpu()  # A GPU that just holds the model has no room for a second one.
            )
    return result


class MergedTensors:
    """Those of a checkpoint, merged as they are read."""

    def __init__(self, stored: Tensors, scale: float) -> None:
        self.stored, self.scale, self.folder = stored, scale, stored.folder
        self._names = plain_names(stored.shapes)
        self.shapes = {plain: stored.shapes[name] for plain, name in self._names.items()}

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        base = self.stored.read(stored := self._names[name], rows)
        if stored == name or not name.endswith(".weight"):
            return base
        up, down = _factors(stored)
        return _sum(base, self.stored.read(up, rows), self.stored.read(down), self.scale)

    def close(self) -> None:
        self.stored.close()

    def was_replaced(self) -> bool:
        return self.stored.was_replaced()
