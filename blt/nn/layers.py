"""Layers with weights. Each knows how its weights start, but leaves filling them to `initial_weights`."""

import hashlib
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blt.nn.fused import rms_norm


class TensorModule(nn.Module):
    """A module that returns one tensor, and says so to the type checker."""

    __call__: Callable[..., Tensor]


class Linear(TensorModule):
    def __init__(self, inputs: int, outputs: int, layer: int | None = None) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.init_std: float = (inputs if layer is None else inputs * 2 * (layer + 1)) ** -0.5

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight)


class Embedding(TensorModule):
    def __init__(self, rows: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(rows, width))
        self.init_std: float = width**-0.5
        self.sparse = False

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight, sparse=self.sparse)


class RMSNorm(TensorModule):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.to(x.dtype), self.eps)


def initial_weights(model: nn.Module, seed: int, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Every weight's first value. It depends on the seed and its name only, so not on the device or sharding."""
    for name, module in model.named_modules():
        if isinstance(module, RMSNorm):
            yield f"{name}.weight", torch.ones(module.weight.shape, device=device)
        elif isinstance(module, Linear | Embedding):
            key = hashlib.sha256(f"{seed} {name}".encode()).digest()
            generator = torch.Generator().manual_seed(int.from_bytes(key[:7]))
            value, std = torch.empty(module.weight.shape, device="cpu"), module.init_std
            yield (
                f"{name}.weight",
                nn.init.trunc_normal_(value, 0, std, -3 * std, 3 * std, generator).to(device),
            )
