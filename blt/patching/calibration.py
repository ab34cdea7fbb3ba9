"""Finds the threshold that gives a wanted patch size."""

import math

from blt.batch import VOCAB_SIZE, Batch
from blt.errors import require
from blt.patching.base import Patcher
from blt.patching.entropy import EntropyPatcher

TOLERANCE = 0.02
_BISECTIONS = 32


def patch_size(patcher: Patcher, batch: Batch) -> float:
    """Positions over patch ends."""
    return len(batch) / int(patcher(batch).sum())


def calibrate(patcher: EntropyPatcher, sample: Batch) -> EntropyPatcher:
    """The patcher with a threshold that gives its `patch_size` on `sample`, to within 2%."""
    if sample.entropies is None:
        sample = sample.with_entropies(patcher.entropies(sample))
    wanted = patcher.config.patch_size

    def size_at(threshold: float) -> float:
        return patch_size(patcher.with_threshold(threshold), sample)

    most = math.log(VOCAB_SIZE) + 1
    low, high = -most, most * (2 * wanted if patcher.config.rule == "accumulated" else 1)
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if size_at(middle) < wanted else (low, middle)
    sizes = {threshold: size_at(threshold) for threshold in (low, high)}
    best = min(sizes, key=lambda threshold: abs(sizes[threshold] - wanted))
    nearest = " or ".join(sorted({f"{size:.2f}" for size in sizes.values()}))
    require(
        abs(sizes[best] / wanted - 1) <= TOLERANCE,
        f"No threshold gives patcher.patch_size={wanted} on this data. The nearest size is {nearest}.",
    )
    return patcher.with_threshold(best)
