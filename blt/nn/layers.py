"""Layers with weights: torch's own linear and embedding layers, with the paper's first values."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn

from blt.config.plugins import is_ours
from blt.nn.kernels.fused import rms_norm

M = TypeVar("M", bound=nn.Module)

# A large table is drawn in blocks of rows, so that a rank draws little more than its own.
_VALUES_A_DRAW = 2**24

if TYPE_CHECKING:

    class Linear(nn.Linear):
        __call__: Callable[..., Tensor]

    class Embedding(nn.Embedding):
        __call__: Callable[..., Tensor]

else:
    Linear, Embedding = nn.Linear, nn.Embedding


class TensorModule(nn.Module):
    """A module that returns one tensor, and says so to the type checker."""

    __call__: Callable[..., Tensor]
    # Set by a module whose steps of generation only connect these layers, and so can run on their NumPy twins.
    layers_in_steps: ClassVar[tuple[str, ...] | None] = None


class Layer(TensorModule):
    """What activation checkpointing computes again as a whole."""


def linear(inputs: int, outputs: int, layer: int | None = None, zero: bool = False) -> Linear:
    """Within a stack, deeper layers start smaller."""
    fan_in = inputs if layer is None else inputs * 2 * (layer + 1)
    return _created(Linear(inputs, outputs, bias=False, device="meta"), 0.0 if zero else fan_in**-0.5)


def embedding(rows: int, width: int, zero: bool = False) -> Embedding:
    return _created(
        Embedding(rows, width, _weight=torch.empty(rows, width, device="meta")), 0.0 if zero else width**-0.5
    )


def identity(width: int) -> Linear:
    return _created(Linear(width, width, bias=False, device="meta"), None, torch.eye)


class Weight(nn.Module):
    """A weight that its owner applies."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, device="meta"))


def vectors(count: int, width: int, std: float) -> Weight:
    return _created(Weight(count, width), std)


def starting_at(values: Callable[[int], Tensor], width: int) -> Weight:
    return _created(Weight(width), None, values)


class RMSNorm(TensorModule):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, device="meta"))
        self.eps = eps
        _created(self, None)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.to(x.dtype), self.eps)


class Bias(TensorModule):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, device="meta"))
        _created(self, 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight.to(x.dtype)


class TiedHead(TensorModule):
    """Holds no weight of its own, so that moving, sharding or loading the model cannot untie it."""

    table: Embedding

    def __init__(self, table: Embedding) -> None:
        super().__init__()
        vars(self)["table"] = table

    @property
    def weight(self) -> Tensor:
        return self.table.weight

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight)


def is_stock(module: nn.Module) -> bool:
    """Whether the module itself, its children aside, is as this package made it."""
    made_here = is_ours(type(module)) or hasattr(module, "init_std") or type(module) is nn.ModuleList
    hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    altered = hasattr(module, "init_std") and not (
        type(module) in (Linear, Embedding) or is_ours(type(module))
    )
    return made_here and not (hooked or altered) and getattr(module, "bias", None) is None


def first_weight(
    layer: nn.Module, seed: int | None = None, name: str = "", rows: slice = slice(None)
) -> Tensor:
    """With a seed, it depends on that and the layer's name alone, so not on the device or the sharding."""
    (length, *rest), std = layer.get_parameter("weight").shape, vars(layer)["init_std"]
    if values := vars(layer).get("init_values"):
        with torch.device("cpu"):
            return cast(Tensor, values(length)[rows])
    start, stop, _ = rows.indices(length)
    # A norm's gain, or a start at zero.
    weight = torch.full((stop - start, *rest), float(std is None), device="cpu")
    size = max(_VALUES_A_DRAW // rest[0], 1) if isinstance(layer, Embedding) else length
    for first in range(start // size * size, stop, size) if std else ():
        key = hashlib.sha256((f"{seed} {name}" + f" {first}" * (first > 0)).encode()).digest()
        generator = None if seed is None else torch.Generator().manual_seed(int.from_bytes(key[:7]))
        drawn = torch.empty(min(size, length - first), *rest, device="cpu")
        nn.init.trunc_normal_(drawn, 0, std, -3 * std, 3 * std, generator)
        weight[max(first - start, 0) : first + size - start] = drawn[max(start - first, 0) : stop - first]
    return weight


def first_weights(
    model: nn.Module, seed: int, rows: Mapping[str, slice] | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Of the weights named in `rows`, only those rows."""
    for name, module in model.named_modules():
        if hasattr(module, "init_std"):
            key = f"{name}.weight"
            yield key, first_weight(module, seed, name, (rows or {}).get(key, slice(None)))


def _at_random(layer: nn.Module) -> Tensor | None:
    device = torch.get_default_device()
    return None if device.type == "meta" else first_weight(layer).to(device)


_weight_for: ContextVar[Callable[[nn.Module], Tensor | None]] = ContextVar("weight_for", default=_at_random)


@contextmanager
def weights_from(weight_for: Callable[[nn.Module], Tensor | None]) -> Iterator[None]:
    """Within this, each new layer takes the weight that `weight_for` gives it. None allocates nothing."""
    token = _weight_for.set(weight_for)
    try:
        yield
    finally:
        _weight_for.reset(token)


def _created(layer: M, init_std: float | None, init_values: Callable[[int], Tensor] | None = None) -> M:
    vars(layer).update(init_std=init_std, init_values=init_values)
    if (weight := _weight_for.get()(layer)) is not None:
        layer.weight = nn.Parameter(weight)
    return layer
