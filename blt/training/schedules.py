"""How the batch, the context and the patch size change over a run's first steps. Each is a function of the step."""

from dataclasses import dataclass, fields
from functools import lru_cache
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BeforeValidator

from blt.errors import require

LONGEST_SCHEDULE = 10**6
# Values are rounded to these, so that there are few to calibrate for and to compile for.
_CONTEXT_UNIT, _PATCH_SIZE_UNIT = 16, 0.25


def _points(value: Any) -> Any:
    pairs = () if value is None else value
    require(
        isinstance(pairs, list | tuple)
        and all(isinstance(each, list | tuple) and len(each) == 2 for each in pairs),
        f"expected [step, value] points, such as [[0,256],[100,512]], not {value!r:.40}",
    )
    return pairs


Points = Annotated[tuple[tuple[int, float], ...], BeforeValidator(_points)]


@dataclass(frozen=True)
class ScheduleConfig:
    """Each has [step, value] points, which lines join. From the last point's step on, the run's own setting holds."""

    batch_bytes: Points = ()
    context: Points = ()
    patch_size: Points = ()

    def __post_init__(self) -> None:
        for field, least, most in zip(fields(self), (1, _CONTEXT_UNIT, 1), (2**31, 2**24, 256), strict=True):
            if points := getattr(self, field.name):
                steps, values = np.array(points).T
                require(
                    len(steps) > 1 and steps[0] == 0 and (np.diff(steps) > 0).all(),
                    f"{field.name} needs two or more [step, value] points, whose steps rise from 0",
                )
                require(
                    steps[-1] <= LONGEST_SCHEDULE, f"{field.name} can span at most {LONGEST_SCHEDULE:,} steps"
                )
                require(
                    ((least <= values) & (values <= most)).all(),
                    f"each value of {field.name} must be {least} to {most:,}",
                )

    @property
    def steps(self) -> int:
        return max((points[-1][0] for points in vars(self).values() if points), default=0)

    def check_ends_within(self, steps: int) -> None:
        require(
            self.steps < steps,
            f"The schedule spans {self.steps:,} steps, and the run has {steps:,}. Shorten the schedule.",
        )


class StepSizes(NamedTuple):
    rows: int
    context: int
    patch_size: float | None  # None for the run's own.


class Schedule:
    def __init__(self, config: ScheduleConfig, rows: int, context: int) -> None:
        """`rows` and `context` are the run's own."""
        self.own = StepSizes(rows, context, None)

        def values(points: Points, unit: float, own: float) -> np.ndarray:
            found = np.full(config.steps, own, np.float64)
            if points:
                steps = np.arange(points[-1][0])
                found[steps] = np.interp(steps, *np.array(points).T) // unit * unit
            return found

        table = np.stack(
            [
                np.maximum(values(config.batch_bytes, 1, rows * context) // context, 1),
                values(config.context, _CONTEXT_UNIT, context),
                values(config.patch_size, _PATCH_SIZE_UNIT, 0),
            ],
            axis=1,
        )
        self._rows_before = np.append(0, table[:, 0].cumsum()).astype(np.int64)
        # Runs of steps that are alike.
        self._starts = np.flatnonzero(np.diff(table, axis=0, prepend=-1).any(axis=1))
        self._sizes = [StepSizes(int(a), int(b), c or None) for a, b, c in table[self._starts].tolist()]
        self._starts = np.append(self._starts, config.steps)

    def at(self, step: int) -> StepSizes:
        """For the update that follows `step` finished ones."""
        run = int(self._starts.searchsorted(step, "right")) - 1
        return self._sizes[run] if run < len(self._sizes) else self.own

    def rows_before(self, step: int) -> int:
        within = min(step, len(self._rows_before) - 1)
        return int(self._rows_before[within]) + (step - within) * self.own.rows

    def runs(self, steps: int) -> list[tuple[StepSizes, int]]:
        """The first `steps` steps, as sizes and how many in a row have them."""
        counts = np.diff(np.append(self._starts, steps).clip(max=steps)).tolist()
        return [each for each in zip([*self._sizes, self.own], counts, strict=True) if each[1]]

    @property
    def patch_sizes(self) -> list[float]:
        return sorted({each.patch_size for each in self._sizes if each.patch_size})


schedule_of = lru_cache(maxsize=8)(Schedule)
