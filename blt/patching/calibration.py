"""Finds the threshold that gives a wanted patch size."""

import logging
import math
from collections.abc import Callable

from torch import Tensor

from blt.batch import Batch
from blt.errors import require

log = logging.getLogger(__name__)

TOLERANCE = 0.02
_BISECTIONS = 32


def patch_size(patcher: Callable[[Batch], Tensor], batch: Batch) -> float:
    """Positions over patch ends."""
    return len(batch) / int(patcher(batch).sum())


def calibrate(size_at: Callable[[float], float], wanted: float, most: float, tolerance: float) -> float:
    """The threshold, from `-most` to `most`, whose patch size comes nearest to `wanted`."""

    def crossing(size: float) -> tuple[float, float]:
        """Thresholds just below and just above the one at which patches reach `size`."""
        low, high = -most, most
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            low, high = (middle, high) if size_at(middle) < size else (low, middle)
        return low, high

    def miss(size: float) -> float:
        return max(size / wanted, wanted / size) - 1

    sizes = sorted(set(map(size_at, crossing(wanted))))
    best, nearest = min(sizes, key=miss), " or ".join(f"{size:.2f}" for size in sizes)
    complaint = f"No threshold gives patcher.patch_size={wanted} on this data. The nearest size is {nearest}."
    require(miss(best) <= tolerance, f"{complaint}\nAsk for such a size, or raise calibration_tolerance.")
    if miss(best) > TOLERANCE:
        log.info(
            f"No threshold gives patches of {wanted} bytes on this data, so they have the nearest size, {best:.2f}."
        )
    # The middle of the range that gives this size is where rounding moves the fewest boundaries.
    return (crossing(best)[1] + crossing(math.nextafter(best, math.inf))[0]) / 2
