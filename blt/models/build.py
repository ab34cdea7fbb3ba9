"""From plain values to a model's config, and from that to the model: as shapes alone, or with its first weights."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from blt.config.plugins import TARGET, Plugin, import_class, targets_in
from blt.config.schema import parse, parse_kind, plain
from blt.errors import require
from blt.models.base import Model, ModelConfig
from blt.models.blt.model import BLTConfig
from blt.models.byte_cnn import ByteCNNConfig
from blt.models.byte_lm import ByteLMConfig
from blt.models.hnet.model import HNetConfig
from blt.models.megabyte import MegabyteConfig
from blt.models.token_lm import TokenLMConfig
from blt.nn.layers import first_weight, weights_from

MODEL_KINDS: dict[str, type[ModelConfig]] = {
    "blt": BLTConfig,
    "byte_lm": ByteLMConfig,
    "byte_cnn": ByteCNNConfig,
    "hnet": HNetConfig,
    "megabyte": MegabyteConfig,
    "token_lm": TokenLMConfig,
}


def parse_model(values: object, key: str = "model") -> ModelConfig:
    """A built-in kind's config, or a user's. This imports the class that `_target_` names."""
    if not isinstance(values, Mapping) or TARGET not in values:
        return parse_kind(MODEL_KINDS, values, key)
    plugin = Plugin.of(values)
    return parse(import_class(plugin.target, ModelConfig), plugin.options, key)  # type: ignore[type-abstract]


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
