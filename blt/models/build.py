"""From plain values to a model's config, and from that to the model: as shapes alone, or with its first weights."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from blt.config.plugins import TARGET, Plugin, import_class
from blt.config.schema import parse, parse_kind
from blt.errors import require
from blt.models.base import Model, ModelConfig
from blt.models.blt.entropy_head import EntropyHeadConfig
from blt.models.blt.model import BLTConfig
from blt.models.byte_cnn import ByteCNNConfig
from blt.models.byte_lm import ByteLMConfig
from blt.models.converted.model import ConvertedConfig
from blt.models.head import TaskHead
from blt.models.hnet.model import HNetConfig
from blt.models.megabyte import MegabyteConfig
from blt.models.token_lm import TokenLMConfig
from blt.nn.layers import first_weight, first_weights, unfilled, weights_from

MODEL_KINDS: dict[str, type[ModelConfig]] = {
    "blt": BLTConfig,
    "byte_lm": ByteLMConfig,
    "byte_cnn": ByteCNNConfig,
    "converted": ConvertedConfig,
    "entropy_head_blt": EntropyHeadConfig,
    "hnet": HNetConfig,
    "megabyte": MegabyteConfig,
    "token_lm": TokenLMConfig,
}


def parse_model(values: object, key: str = "model") -> ModelConfig:
    """By its `kind`, or else this imports the class that `_target_` names."""
    if not isinstance(values, Mapping) or TARGET not in values:
        return parse_kind(MODEL_KINDS, values, key)
    plugin = Plugin.of(values)
    return parse(import_class(plugin.target, ModelConfig), plugin.options, key)  # type: ignore[type-abstract]


def skeleton(config: ModelConfig, seed: int = 0) -> Model:
    """For weights that come from elsewhere. The layers of `blt.nn` take no memory, and others what they ask for."""
    return _built(config, seed, (lambda _: None) if config.declares("builds_on_meta") else unfilled)


def new_model(config: ModelConfig, seed: int) -> Model:
    """For training. If it builds on the meta device, `materialise` and `deferred_weights` complete it."""
    return (skeleton if config.declares("builds_on_meta") else initialised)(config, seed)


def materialise(model: Model, device: torch.device) -> None:
    """Moves it to the device. What was on the meta device gets memory there, but no values."""
    model._apply(lambda each: torch.empty_like(each, device=device) if each.is_meta else each.to(device))  # type: ignore[no-untyped-call]


def deferred_weights(
    model: Model, seed: int, rows: Mapping[str, slice], but_for: Container[str] = ()
) -> Iterable[tuple[str, Tensor]]:
    """The first values that `new_model` has left out."""
    return first_weights(model, seed, rows, but_for) if model.config.declares("builds_on_meta") else ()


def cast(module: nn.Module, dtype: torch.dtype) -> None:
    """Unlike `to`, this leaves complex tensors as they are."""
    module._apply(lambda each: each.to(dtype) if each.is_floating_point() else each)


def initialised(config: ModelConfig, seed: int) -> Model:
    """On the CPU. Every layer has its values from the start, so a constructor can change them."""
    # A value depends on its layer's name, which is known only once the whole model stands: hence a rehearsal.
    created: list[nn.Module] = []

    def noted(layer: nn.Module) -> Tensor:
        created.append(layer)
        return unfilled(layer)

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
        before, model = torch.get_rng_state(), config.build()
        require(isinstance(model, Model), f"{type(config).__name__}.build must return a blt.Model.")
        if config.task_head:
            model._modules["task_head"] = config.task_head.build(TaskHead, model.state_width)  # type: ignore[type-abstract]
        has_drawn = not torch.get_rng_state().equal(before)
    # Such a seed is saved with the model, since it also decides what the constructor keeps out of state_dict.
    vars(model).update(config=config, build_seed=seed if has_drawn else None)
    return model
