"""A BLT that cuts its own patches, wherever a score of its encoder's states is above a threshold."""

import math
from copy import copy
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from blt.batch import Batch
from blt.errors import BLTError, require
from blt.models.blt.cache import BLTCache
from blt.models.blt.model import BLT, BLTConfig
from blt.models.output import Output
from blt.nn.cache import Array, CacheSize, StepPositions

_FOLLOWING = 0.5  # How far the threshold moves towards the one that would have suited the latest step.


@dataclass(frozen=True, kw_only=True)
class SelfPatchingConfig(BLTConfig):
    patch_size: float = 4.5  # What training keeps the threshold at.

    needs_patches: ClassVar[bool] = False
    flops_per_byte = BLTConfig.flops_per_byte

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 < self.patch_size < math.inf, f"patch_size must be above 1, not {self.patch_size}")

    def build(self) -> "SelfPatchingBLT":
        return SelfPatchingBLT(self)

    @property
    def patch_targets(self) -> tuple[float | None, ...]:
        return (self.patch_size,)


class SelfPatchingBLT(BLT):
    """Subclasses implement `patch_scores`."""

    config: SelfPatchingConfig
    threshold: Tensor

    def __init__(self, config: SelfPatchingConfig) -> None:
        super().__init__(config)
        self.register_buffer("threshold", torch.zeros(()))

    def patch_scores(self, states: Tensor) -> Tensor:
        """The encoder's states, [n, width], to [n] scores. Each may depend on its own position's state only."""
        raise BLTError(f"{type(self).__name__} must define patch_scores.")

    def forward(self, batch: Batch) -> Output:  # type: ignore[override]
        states = self.encoder.byte_states(self.encoder.embed(batch), batch.segments)
        scores = self.patch_scores(states[-1])
        batch = batch.with_patches(scores > self.threshold)
        layout = batch.layout
        patch_states = self.latent(self.encoder.patch_states(states, layout.own, layout.slots), layout)
        logits = self.decoder(states[-1], patch_states, batch)
        return Output(logits, layouts=(layout,), states={"patch_scores": scores})

    @torch.no_grad()
    def calibrate(self, scores: Tensor) -> None:
        """A segment's first position always ends a patch, and has an infinite score here."""
        free = scores[scores.isfinite()].float().sort(descending=True).values
        if len(free) > 1:
            above = min(
                max(round(len(scores) / self.config.patch_size) - len(scores) + len(free), 1), len(free) - 1
            )
            fitting = free[above - 1 : above + 1].mean().to(self.threshold)
            self.threshold.lerp_(fitting, _FOLLOWING if self.threshold else 1.0)

    def with_threshold(self, threshold: float) -> Self:
        other = copy(self)
        vars(other)["_buffers"] = self._buffers | {"threshold": torch.full_like(self.threshold, threshold)}
        return other

    def new_cache(self, capacity: CacheSize) -> BLTCache:
        return _SelfPatchingCache(self, capacity)


class _SelfPatchingCache(BLTCache):
    finds_patches = True

    def __init__(self, model: SelfPatchingBLT, capacity: CacheSize) -> None:
        super().__init__(model.encoder, model.latent, model.decoder, capacity)
        self.model, self.arrays = model, capacity.arrays

    def ends_in(self, batch: Batch) -> Tensor:
        encoder = self.model.encoder
        return self._ends(encoder.byte_states(encoder.embed(batch), batch.segments)[-1])

    def ends_at(self, at: StepPositions) -> Array:
        return self.arrays.twin(self._ends(torch.as_tensor(self.byte_states[-1][at.rows, at.entries])))

    def _ends(self, states: Tensor) -> Tensor:
        return self.model.patch_scores(states) > self.model.threshold
