"""What a training step costs, given which weights train, and how many steps a budget pays for."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from torch import nn

from blt.data.rows import Mixture
from blt.errors import BLTError, require
from blt.models.base import Model, ModelConfig
from blt.models.build import skeleton
from blt.nn.config import UnknownCost
from blt.nn.layers import TiedHead
from blt.nn.mixers.base import Mixer
from blt.objective import Objective
from blt.training.config import MOST_STEPS, RunConfig
from blt.training.lora import adapters
from blt.training.optimizer import prepare_weights
from blt.training.schedules import StepSizes

# Per byte, by the patch size, and that of a second stage if there is one. It also takes a shorter `context=`.
TrainingFlops = Callable[..., float]


def flops_of_run(config: RunConfig, objective: Objective | None = None) -> TrainingFlops:
    if not (config.optimizer.freeze or config.optimizer.lora_rank):
        return _in_full(config.model, objective)
    model = skeleton(config.model)
    prepare_weights(model, config.optimizer)
    return flops_of(model, objective, config.store_frozen)


def _in_full(config: ModelConfig, objective: Objective | None) -> TrainingFlops:
    """Each product comes again for the gradients of both of its factors."""

    @cache
    def within(context: int | None) -> ModelConfig:
        return config if context in (None, config.context) else replace(config, context=context or 0)

    def flops(*sizes: float, context: int | None = None) -> float:
        return 3 * within(context).flops_per_byte(*sizes) + (objective.flops_per_byte() if objective else 0)

    return flops


def flops_of(model: Model, objective: Objective | None = None, stores_frozen: bool = False) -> TrainingFlops:
    """Call `prepare_weights` first."""
    in_full = _in_full(model.config, objective)
    if all(weight.requires_grad for weight in model.parameters()):
        return in_full
    changes = list(_changes(model))

    def flops(patch_size: float, *inner_sizes: float, context: int | None = None) -> float:
        runs = ((model.runs_per_byte(name, patch_size), change) for name, change in changes)
        spared = model.config.frozen_flops_per_byte(patch_size) if stores_frozen else 0
        return (
            in_full(patch_size, *inner_sizes, context=context)
            - spared
            + sum(rate * change((context or model.config.context) * rate) for rate, change in runs if rate)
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
    # No gradient flows into the layers before the first that trains. A static model lists them in their order of use.
    is_reached = not model.config.declares("is_static")
    for name, layer in model.named_modules():
        if layer is model.task_head:  # It comes last, and is not counted.
            return
        if isinstance(layer, nn.Linear | TiedHead):
            products = 1 + layer.weight.requires_grad + is_reached - (0 if name in added else 3)
            yield name, partial(_products_of, layer, products)
        elif isinstance(layer, Mixer) and not (
            is_reached or any(each.requires_grad for each in layer.parameters())
        ):
            yield name, partial(_spared_between_positions, layer)
        is_reached = is_reached or any(each.requires_grad for each in layer.parameters(recurse=False))


@dataclass(frozen=True)
class Budget:
    """The FLOPs of a model that chooses its own patches, and so what each of its steps costs."""

    flops: float
    expected_steps: int  # If every patch had the target size.
    most_steps: int

    def spent(self, steps: int, flops: float) -> float:
        return max(flops / self.flops, steps / self.most_steps)

    def steps(self, so_far: int, flops: float) -> int:
        """The run's length, if the steps to come cost as those so far have."""
        if not flops:
            return self.expected_steps
        return min(max(int(self.flops / flops * so_far), so_far), self.most_steps)


def budget_of_run(
    config: RunConfig, mixture: Mixture, patch_size: float, other_flops: Callable[[int], float], expected: int
) -> Budget | None:
    """For a run of `expected` steps. None where that length is certain."""
    flops, targets = config.trainer.max_flops, config.model.patch_targets
    if not (flops and any(targets)):
        return None
    longest = [config.model.context if target else patch_size for target in targets]
    unsized = replace(config, schedule=replace(config.schedule, patch_size=()))
    most = steps_of_run(unsized, mixture, longest[0], other_flops, longest[1:])
    return Budget(flops - other_flops(expected), expected, most)


def steps_of_run(
    config: RunConfig,
    mixture: Mixture,
    patch_size: float,
    other_flops: Callable[[int], float] = lambda _: 0.0,
    inner_sizes: Sequence[float] = (),
) -> int:
    """`max_steps`, unless a number of passes or a budget sets the length."""
    steps, passes = steps_within(config, patch_size, other_flops, inner_sizes), config.trainer.max_passes
    if passes is None:
        return steps
    # In a mixture, the source that repeats most decides.
    within = bisect_right(
        range(1, MOST_STEPS), passes, key=lambda count: max(mixture.passes(config.rows_in(count)))
    )
    return min(max(within, 1), steps if config.trainer.max_flops else MOST_STEPS)


def flops_by_steps(
    config: RunConfig, patch_size: float, inner_sizes: Sequence[float] = ()
) -> Callable[[int], float]:
    """Of a run's first so many steps."""
    per_byte = flops_of_run(config, config.objective.build(Objective) if config.objective else None)

    @cache
    def of_step(sizes: StepSizes) -> float:
        rate = per_byte(sizes.patch_size or patch_size, *inner_sizes, context=sizes.context)
        return sizes.rows * config.model.context * rate

    return lambda steps: sum(of_step(sizes) * count for sizes, count in config.by_step.runs(steps))


def steps_within(
    config: RunConfig,
    patch_size: float,
    other_flops: Callable[[int], float] = lambda _: 0.0,
    inner_sizes: Sequence[float] = (),
) -> int:
    """`max_steps`, or as many as `max_flops` pays for, beside the `other_flops` of that many steps."""
    budget = config.trainer.max_flops
    if budget is None:
        return config.trainer.max_steps
    try:
        flops_in, scheduled = flops_by_steps(config, patch_size, inner_sizes), config.schedule.steps
        most = int(budget / (flops_in(scheduled + 1) - flops_in(scheduled))) + scheduled
        require(
            most <= MOST_STEPS,
            f"trainer.max_flops={budget:.3g} pays for {most:.3g} steps, and a run can have at most {MOST_STEPS:,}.",
        )
        steps = bisect_right(
            range(1, most + 1), budget, key=lambda count: flops_in(count) + other_flops(count)
        )
        first = flops_in(1) + other_flops(1)
    except UnknownCost as missing:
        raise BLTError(
            f"trainer.max_flops needs the run's FLOPs, which are unknown. Define {missing}."
        ) from None
    require(steps, f"trainer.max_flops={budget:.3g} does not pay for one step, which takes {first:.3g}.")
    return steps
