"""A user's own patcher: importing it, and checking that it keeps the rules."""

import pkgutil
import random
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from blt.batch import Batch
from blt.errors import BLTError, first_line, require
from blt.patching.base import Patcher, PatcherConfig

_PREFIXES = 64


@dataclass(frozen=True, kw_only=True)
class CustomConfig(PatcherConfig):
    target: str  # The dotted name of a Patcher subclass.
    options: dict[str, Any] = field(default_factory=dict)


def import_patcher(config: CustomConfig) -> Patcher:
    try:
        cls = pkgutil.resolve_name(config.target)
    except (ImportError, AttributeError, ValueError) as error:
        raise BLTError(f"Cannot import the patcher {config.target}: {first_line(error)}") from None
    require(isinstance(cls, type) and issubclass(cls, Patcher), f"{config.target} must subclass blt.Patcher.")
    try:
        patcher: Patcher = cls(**config.options)
    except TypeError as error:
        raise BLTError(f"{config.target} does not take these options: {error}") from None
    patcher.config = config
    return patcher.eval()


@torch.no_grad()
def check_patcher(patcher: Patcher, sample: Batch) -> None:
    """Refuse a patcher whose boundaries depend on later bytes, or on other segments."""
    name = type(patcher).__name__
    cuts = patcher.cut(sample)
    require(
        isinstance(cuts, Tensor) and cuts.dtype == torch.bool and cuts.shape == sample.inputs.shape,
        f"{name}.cut must return one boolean for each position.",
    )
    lengths, rng = sample.segments.lengths, random.Random(0)
    for inputs, ends in zip(sample.inputs.split(lengths), patcher(sample).split(lengths), strict=True):
        ids = inputs.tolist()
        require(
            patcher(Batch.of_inputs([ids])).equal(ends),
            f"{name} cuts a segment differently when it stands alone: it reads other segments, or is random.",
        )
        for stop in rng.sample(range(1, len(ids) + 1), min(_PREFIXES, len(ids))):
            require(
                patcher(Batch.of_inputs([ids[:stop]])).equal(ends[:stop]),
                f"{name} looks ahead: its boundaries in the first {stop} positions of a sample change with "
                "the bytes after them, so a model trained on it would read the future.",
            )
            start = int(ends[:stop].nonzero()[-1])
            require(
                not patcher.forgets_finished_patches
                or patcher(Batch.of_inputs([ids[start:]])).equal(ends[start:]),
                f"{name} sets forgets_finished_patches, but reads bytes from before the latest patch end.",
            )
