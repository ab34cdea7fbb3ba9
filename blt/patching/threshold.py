"""The rules that compare entropies with a threshold, and the search for the threshold that gives a patch size."""

import logging
import math
from collections.abc import Callable

import torch
from torch import Tensor

from blt.batch import Batch, Segments
from blt.errors import require

log = logging.getLogger(__name__)


# Integer sums are exact, so a segment's boundaries cannot depend on what lies before it in the batch.
_FIXED_POINT = 2**30
TOLERANCE = 0.02
_BISECTIONS = 32


def rises(entropies: Tensor) -> Tensor:
    """H[i] − H[i−1]. Meaningless at a segment's first position, which ends a patch regardless."""
    return entropies.diff(prepend=entropies[:1])


def cap_length(ends: Tensor, max_length: int) -> Tensor:
    """Also end every patch that has reached `max_length`. `ends[0]` must be true."""
    index = torch.arange(len(ends), device=ends.device)
    return (index - (index * ends).cummax(0).values) % max_length == 0


def accumulate(entropies: Tensor, segments: Segments, threshold: float, max_length: int | None) -> Tensor:
    """End a patch once its summed entropy reaches `threshold`, or it reaches `max_length`."""
    n = len(entropies)
    sums = (entropies * _FIXED_POINT).long().cumsum(0)
    index = torch.arange(n, device=entropies.device)
    next_segment = segments.offsets[segments.starts.cumsum(0)]
    # If a patch ends at i, the next ends at following[i].
    following = torch.searchsorted(sums, sums + round(min(threshold, 1e9) * _FIXED_POINT))
    following = following.clamp(index + 1, index + (max_length or n)).minimum(next_segment)
    jumps, chain = following.tolist(), [0]
    while (position := jumps[chain[-1]]) < n:
        chain.append(position)
    return torch.zeros_like(index, dtype=torch.bool).index_fill_(0, index.new_tensor(chain), True)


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
