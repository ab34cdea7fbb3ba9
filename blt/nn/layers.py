"""Layers with weights: torch's own linear and embedding layers, with the paper's first values."""

import hashlib
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar, cast

import torch
from torch import Tensor, nn

from blt.config.plugins import reset_outdated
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


class StepModule(nn.Module):
    """A module that says whether a step of cached generation can call it."""

    # The layers that its forward pass calls, if that mixes positions only through a cache. None if this is unknown.
    layers_in_steps: ClassVar[tuple[str, ...] | None] = None
    # Whether it only connects those layers, in code that also runs on their NumPy twins.
    runs_on_numpy: ClassVar[bool] = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reset_outdated(cls, StepModule, ("layers_in_steps", "runs_on_numpy"), by=("forward",))


class TensorModule(StepModule):
    """A module that returns one tensor, and says so to the type checker."""

    __call__: Callable[..., Tensor]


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


class Weight(StepModule):
    """A weight that its owner applies."""

    layers_in_steps = ()

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(shape, device="meta"))


def vectors(count: int, width: int, std: float) -> Weight:
    return _created(Weight(count, width), std)


def starting_at(values: Callable[[int], Tensor], width: int) -> Weight:
    return _created(Weight(width), None, values)


class RMSNorm(TensorModule):
    layers_in_steps = ()

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, device="meta"))
        self.eps = eps
        _created(self, None)

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight.to(x.dtype), self.eps)


class Bias(TensorModule):
    layers_in_steps = ()

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width, device="meta"))
        _created(self, 0.0)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight.to(x.dtype)


class TiedHead(TensorModule):
    """Holds no weight of its own, so that moving, sharding or loading the model cannot untie it."""

    table: Embedding
    layers_in_steps = ()

    def __init__(self, table: Embedding) -> None:
        super().__init__()
        vars(self)["table"] = table

    @property
    def weight(self) -> Tensor:
        return self.table.weight

    def forward(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.weight)


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def is_plain_table(layer: nn.Module) -> bool:
    """Whether indexing its weight does all that calling it would."""
    return type(layer) is Embedding and layer.max_norm is layer.padding_idx is None and not has_hooks(layer)


def unknown_in_steps(module: nn.Module, names: Iterable[str], prefix: str = "") -> Iterator[str]:
    """Those of its layers `names`, and of theirs, that may give other results in a cached step than in a full pass."""
    for name in names:
        if not isinstance(layer := getattr(module, name, None), nn.Module):
            continue
        inner = getattr(layer, "layers_in_steps", None)
        if type(layer) in (Linear, nn.ModuleList) or is_plain_table(layer):
            inner = layer._modules
        if inner is None or has_hooks(layer):
            yield prefix + name
        else:
            yield from unknown_in_steps(layer, inner, f"{prefix}{name}.")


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
    model: nn.Module, seed: int, rows: Mapping[str, slice], but_for: Container[str] = ()
) -> Iterator[tuple[str, Tensor]]:
    """Of the weights named in `rows`, only those rows."""
    for name, module in model.named_modules():
        if hasattr(module, "init_std") and (key := f"{name}.weight") not in but_for:
            yield key, first_weight(module, seed, name, rows.get(key, slice(None)))


def unfilled(layer: nn.Module) -> Tensor:
    """A weight that a constructor can read, unlike one on the meta device, and that has no pages yet."""
    return torch.empty_like(layer.get_parameter("weight"), device="cpu")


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
