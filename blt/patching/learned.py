"""Patches that the model's own router chooses."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from blt.batch import Batch
from blt.errors import BLTError, require
from blt.models.base import Model, evaluating
from blt.patching.base import Materials, Patcher, PatcherConfig


@dataclass(frozen=True, kw_only=True)
class LearnedConfig(PatcherConfig):
    """Only a wish that is handed to the model. Its run has no patcher."""

    kind: str = "learned"
    patch_size: float = 4.5  # What the ratio loss aims at.

    def __post_init__(self) -> None:
        require(1 < self.patch_size < math.inf, f"patch_size must be above 1, not {self.patch_size}")
        require(self.max_length is None, "a router's patches cannot have a max_length")

    def build(self, materials: Materials) -> Patcher:
        raise BLTError(
            "Learned patches come from a trained H-Net. Name one with checkpoint=, or as model:RUN."
        )

    @property
    def is_learned(self) -> bool:
        return True

    @property
    def expected_patch_size(self) -> float:
        return self.patch_size


def cuts_of(model: Model, prepare: Callable[[Batch], Batch], depth: int = 0) -> Patcher:
    """The patches that a model reports at one of its stages, for those who show patches."""
    return _ReportedCuts(model, prepare, depth)


class _ReportedCuts(Patcher):
    def __init__(self, model: Model, prepare: Callable[[Batch], Batch], depth: int) -> None:
        super().__init__()
        self.model, self.prepare, self.depth = model, prepare, depth

    def cut(self, batch: Batch) -> Tensor:
        with evaluating(self.model):
            layouts = self.model.run(self.prepare(batch)).layouts
        require(layouts, f"A model of kind {self.model.config.kind} has no patches.")
        ends = layouts[self.depth].ends
        for outer in reversed(layouts[: self.depth]):
            ends = outer.ends & ends[outer.read]
        return ends
