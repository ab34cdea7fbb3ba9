"""How long a phase trains."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from blt.data.rows import Mixture
from blt.errors import BLTError, require
from blt.nn.costs import UnknownCost
from blt.objective import Objective
from blt.training.config import MOST_STEPS, RunConfig
from blt.training.flops import flops_of_run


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
    most = steps_of_run(config, mixture, longest[0], other_flops, longest[1:])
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
        range(1, MOST_STEPS), passes, key=lambda count: max(mixture.passes(count * config.rows_per_step))
    )
    return min(max(within, 1), steps if config.trainer.max_flops else MOST_STEPS)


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
        objective = config.objective.build(Objective) if config.objective else None
        step_flops = config.bytes_per_step * flops_of_run(config, objective)(patch_size, *inner_sizes)
        most = int(budget / step_flops)
        require(
            most <= MOST_STEPS,
            f"trainer.max_flops={budget:.3g} pays for {most:.3g} steps, and a run can have at most {MOST_STEPS:,}.",
        )
        steps = bisect_right(
            range(1, most + 1), budget, key=lambda count: count * step_flops + other_flops(count)
        )
        first = step_flops + other_flops(1)
    except UnknownCost as missing:
        raise BLTError(
            f"trainer.max_flops needs the run's FLOPs, which are unknown. Define {missing}."
        ) from None
    require(steps, f"trainer.max_flops={budget:.3g} does not pay for one step, which takes {first:.3g}.")
    return steps
