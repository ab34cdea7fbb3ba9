"""From a model's config to the model: as shapes alone, or with its first weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from blt.errors import require
from blt.models.base import Model, ModelConfig
from blt.nn.layers import first_weight, weights_from
from blt.plugins import targets_in
from blt.schema import plain


def is_built_in(config: ModelConfig) -> bool:
    """Whether the model holds none of a user's code."""
    return not any(targets_in(plain(config)))


def skeleton(config: ModelConfig, seed: int = 0) -> Model:
    """Our own layers take no memory. A user's get what their constructors give them."""
    return _built(config, seed, (lambda _: None) if is_built_in(config) else _untouched)


def _untouched(layer: nn.Module) -> Tensor:
    """A weight that a user's constructor can read, unlike one on the meta device, and that has no pages yet."""
    return torch.empty_like(layer.get_parameter("weight"), device="cpu")


def initialised(config: ModelConfig, seed: int) -> Model:
    """On the CPU. Our layers have their values from the start, so a user's constructor can change them."""
    # A value depends on its layer's name, which is known only once the whole model stands: hence a rehearsal.
    created: list[nn.Module] = []

    def noted(layer: nn.Module) -> Tensor:
        created.append(layer)
        return _untouched(layer)

    names = {layer: name for name, layer in _built(config, seed, noted).named_modules()}
    in_order = (names.get(layer, f"#{index}") for index, layer in enumerate(created))
    return _built(config, seed, lambda layer: first_weight(layer, seed, next(in_order)))


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seeds the random numbers of the CPU and of a GPU, and afterwards puts the caller's back."""
    gpus = [device] if device and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield


def _built(config: ModelConfig, seed: int, weight_for: Callable[[nn.Module], Tensor | None]) -> Model:
    with weights_from(weight_for), seeded(seed):
        model = config.build()
    require(isinstance(model, Model), f"{type(config).__name__}.build must return a blt.Model.")
    # The seed is saved with the model, since it also decides what the constructor keeps out of state_dict.
    vars(model).update(config=config, build_seed=seed)
    return model
