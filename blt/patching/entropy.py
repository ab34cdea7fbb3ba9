"""Patches from the entropy of a small model's predictions."""

import math
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor, nn

from blt.batch import BYTE_OFFSET, VOCAB_SIZE, Batch, Segments
from blt.errors import BLTError, require
from blt.models.base import Model
from blt.models.byte_cnn import ByteCNN
from blt.models.byte_lm import ByteLM
from blt.patching.base import Patcher, PatcherConfig
from blt.patching.rules import accumulate, entropy_of, rises

NEWLINE = ord("\n") + BYTE_OFFSET


@dataclass(frozen=True, kw_only=True)
class EntropyConfig(PatcherConfig):
    kind: str = "entropy"
    rule: Literal["global", "monotonic", "combined", "accumulated"] = "global"
    patch_size: float = 4.5  # What calibration aims at.
    threshold: float | None = None  # In nats. None until calibrated.
    min_rise: float = 0.0  # The combined rule's threshold on H[i] − H[i−1].
    reset_at_newline: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require(1 <= self.patch_size < math.inf, f"patch_size must be at least 1, not {self.patch_size}")
        require(self.threshold is None or math.isfinite(self.threshold), "threshold must be a finite number")
        require(
            self.threshold is not None or self.patch_size <= (self.max_length or math.inf),
            f"patch_size ({self.patch_size}) cannot exceed max_length ({self.max_length})",
        )


class EntropyTable(nn.Module):
    """The entropy of a two-byte model after every pair of ids."""

    def __init__(self) -> None:
        super().__init__()
        self.table: Tensor
        self.register_buffer("table", torch.empty(VOCAB_SIZE, VOCAB_SIZE))

    def lookup(self, ids: Tensor, segments: Segments) -> Tensor:
        previous = ids.roll(1).masked_fill_(segments.starts, 0)
        return self.table.flatten().index_select(0, ids.add(previous, alpha=VOCAB_SIZE))


EntropySource = ByteLM | EntropyTable


@torch.no_grad()
def entropy_source(model: Model) -> EntropySource:
    """What a patcher keeps of a stage 1 model."""
    if isinstance(model, ByteCNN):
        ids, source = torch.arange(VOCAB_SIZE, device=model.device), EntropyTable()
        source.table = entropy_of(model.logits(torch.cartesian_prod(ids, ids))).view_as(source.table)
        return source
    if type(model) is ByteLM:
        return model
    raise BLTError(f"A model of kind {model.config.kind} cannot serve as an entropy model.")


class EntropyPatcher(Patcher):
    config: EntropyConfig
    forgets_finished_patches = True

    def __init__(self, config: EntropyConfig, source: EntropySource) -> None:
        super().__init__()
        self.config = config
        self.source = source.requires_grad_(False)

    def with_threshold(self, threshold: float) -> "EntropyPatcher":
        return EntropyPatcher(replace(self.config, threshold=threshold), self.source)

    def model_segments(self, batch: Batch) -> Segments:
        """The entropy model's contexts. After a reset, the newline is the first byte that it sees."""
        if self.config.reset_at_newline:
            return batch.segments.split_before(batch.inputs == NEWLINE)
        return batch.segments

    @torch.no_grad()
    def entropies(self, batch: Batch) -> Tensor:
        """[n], in fp32 whatever precision the model around it trains in."""
        segments = self.model_segments(batch)
        if isinstance(self.source, EntropyTable):
            return self.source.lookup(batch.inputs, segments)
        with torch.autocast(batch.inputs.device.type, enabled=False):
            return entropy_of(self.source(replace(batch, segments=segments)))

    def cut(self, batch: Batch) -> Tensor:
        config, threshold = self.config, self.config.threshold
        assert threshold is not None, "calibrate first"
        entropies = self.entropies(batch) if batch.entropies is None else batch.entropies
        match config.rule:
            case "global":
                return entropies > threshold
            case "monotonic":
                return rises(entropies) > threshold
            case "combined":
                return (entropies > threshold) & (rises(entropies) > config.min_rise)
            case "accumulated":
                return accumulate(entropies, batch.segments, threshold, config.max_length)

    def is_complete(self, entropies: list[float]) -> bool:
        """`cut` for a patch's newest position alone, given the entropies from the previous patch's end on."""
        config, threshold = self.config, self.config.threshold
        assert threshold is not None, "calibrate first"
        if len(entropies) - 1 == config.max_length:
            return True
        match config.rule:
            case "global":
                return entropies[-1] > threshold
            case "monotonic":
                return entropies[-1] - entropies[-2] > threshold
            case "combined":
                return entropies[-1] > threshold and entropies[-1] - entropies[-2] > config.min_rise
            case "accumulated":
                return sum(entropies[1:]) >= threshold

    def flops_per_byte(self) -> float:
        return self.source.config.flops_per_byte() if isinstance(self.source, ByteLM) else 0.0
