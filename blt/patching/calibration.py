"""Finds the threshold that gives a wanted patch size."""

import logging
import math

from blt.batch import VOCAB_SIZE, Batch
from blt.errors import require
from blt.patching.base import Patcher
from blt.patching.entropy import EntropyPatcher

log = logging.getLogger(__name__)

TOLERANCE = 0.02
_BISECTIONS = 32


def patch_size(patcher: Patcher, batch: Batch) -> float:
    """Positions over patch ends."""
    return len(batch) / int(patcher(batch).sum())


def calibrate(patcher: EntropyPatcher, sample: Batch, tolerance: float = TOLERANCE) -> EntropyPatcher:
    """The patcher with the threshold that comes nearest to its `patch_size` on `sample`."""
    if sample.entropies is None:
        sample = sample.with_entropies(patcher.entropies(sample))
    wanted = patcher.config.patch_size
    most = (math.log(VOCAB_SIZE) + 1) * (2 * wanted if patcher.config.rule == "accumulated" else 1)

    def size_at(threshold: float) -> float:
        return patch_size(patcher.with_threshold(threshold), sample)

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
        log.warning(complaint)
    # The middle of the range that gives this size is where rounding moves the fewest boundaries.
    return patcher.with_threshold((crossing(best)[1] + crossing(math.nextafter(best, math.inf))[0]) / 2)
