"""What a training step costs, given which weights train."""

from collections.abc import Callable, Iterator
from functools import partial

from torch import nn

from blt.models.base import Model, ModelConfig
from blt.models.construction import is_built_in, skeleton
from blt.nn.layers import TiedHead
from blt.nn.mixers.base import Mixer
from blt.objective import Objective
from blt.training.config import RunConfig
from blt.training.freezing import adapters
from blt.training.optimizer import prepare_weights

# Per byte, by the patch size, and that of a second stage if there is one.
TrainingFlops = Callable[..., float]


def flops_of_run(config: RunConfig, objective: Objective | None = None) -> TrainingFlops:
    if not (config.optimizer.freeze or config.optimizer.lora_rank):
        return _in_full(config.model, objective)
    model = skeleton(config.model)
    prepare_weights(model, config.optimizer)
    return flops_of(model, objective)


def _in_full(config: ModelConfig, objective: Objective | None) -> TrainingFlops:
    """Each product comes again for the gradients of both of its factors."""
    return lambda *sizes: (
        3 * config.ask_cost("flops_per_byte", *sizes) + (objective.flops_per_byte() if objective else 0)
    )


def flops_of(model: Model, objective: Objective | None = None) -> TrainingFlops:
    """Call `prepare_weights` first."""
    in_full = _in_full(model.config, objective)
    if all(weight.requires_grad for weight in model.parameters()):
        return in_full
    changes = list(_changes(model))

    def flops(patch_size: float, *inner_sizes: float) -> float:
        runs = ((model.runs_per_byte(name, patch_size), change) for name, change in changes)
        return in_full(patch_size, *inner_sizes) + sum(
            rate * change(model.config.context * rate) for rate, change in runs if rate
        )

    return flops


def _products_of(layer: nn.Linear | TiedHead, count: int, length: float) -> float:
    return count * 2 * layer.weight.numel()


def _spared_between_positions(mixer: Mixer, length: float) -> float:
    """The backward pass of the products that have no weights, which are those that grow with the length."""
    return -2 * (mixer.flops(length) - mixer.flops(1))


def _changes(model: Model) -> Iterator[tuple[str, Callable[[float], float]]]:
    """By layer: what each of its runs costs beyond `_in_full`, in segments of some length."""
    added = dict(adapters(model))
    # No gradient flows into the layers before the first that trains. Built-in models list them in their order of use.
    is_reached = not is_built_in(model.config)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | TiedHead):
            products = 1 + layer.weight.requires_grad + is_reached - (0 if name in added else 3)
            yield name, partial(_products_of, layer, products)
        elif isinstance(layer, Mixer) and not (
            is_reached or any(each.requires_grad for each in layer.parameters())
        ):
            yield name, partial(_spared_between_positions, layer)
        is_reached = is_reached or any(each.requires_grad for each in layer.parameters(recurse=False))
