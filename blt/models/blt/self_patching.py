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

# The threshold suits the scores of the latest steps together: of a 32nd of those so far, and at most so many.
_REMEMBERED_STEPS, _SCORES_A_STEP = 128, 128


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
    calibrations: Tensor
    recent_scores: Tensor

    def __init__(self, config: SelfPatchingConfig) -> None:
        super().__init__(config)
        self.register_buffer("threshold", torch.zeros(()))
        self.register_buffer("calibrations", torch.zeros((), dtype=torch.int64))
        # The bits of floats, so that no cast of the model rounds them.
        self.register_buffer(
            "recent_scores", torch.zeros(_REMEMBERED_STEPS, _SCORES_A_STEP, dtype=torch.int32)
        )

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
        if len(scores) < 2:
            return
        steps, recent = int(self.calibrations), self.recent_scores.view(torch.float32)
        # Evenly spaced by rank. The offset moves from step to step, so that between them they miss no rank.
        ranks = (torch.arange(_SCORES_A_STEP) + (0.5 + steps * 0.618) % 1) * len(scores) / _SCORES_A_STEP
        taken = scores.float().sort().values[ranks.long().clamp(max=len(scores) - 1)].to(recent.device)
        recent.copy_(torch.cat([taken[None], recent[:-1]]))
        pooled = recent[: steps // 32 + 1].flatten().sort(descending=True).values
        starts, size = int(pooled.isinf().sum()), self.scheduled_patch_size or self.config.patch_size
        above = max(round(len(pooled) / size), starts + 1)
        # A mean over the ranks nearby lands in any gap there, and not on a score that many positions share.
        if (reach := min(above // 8 + 1, above - starts, len(pooled) - above)) > 0:
            self.threshold.copy_(pooled[above - reach : above + reach].mean())
        self.calibrations += 1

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
