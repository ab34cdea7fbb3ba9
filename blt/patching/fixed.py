"""Patchers that need no model."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Self

import torch
from torch import Tensor

from blt.batch import BYTE_OFFSET, Batch
from blt.errors import require_positive
from blt.patching.base import Patcher, PatcherConfig, PatcherInputs
from blt.patching.threshold import cap_length

_MAX_LENGTHS = range(1, 65)


@dataclass(frozen=True, kw_only=True)
class StridedConfig(PatcherConfig):
    kind: str = "strided"
    patch_size: int = 4

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "patch_size")

    def build(self, inputs: PatcherInputs) -> "StridedPatcher":
        return StridedPatcher(self)

    def resized(self, patch_size: float) -> Self:
        return replace(self, patch_size=int(patch_size))

    @property
    def expected_patch_size(self) -> float:
        return self.patch_size


class StridedPatcher(Patcher):
    config: StridedConfig
    forgets_finished_patches = True

    def __init__(self, config: StridedConfig) -> None:
        super().__init__()
        self.config = config

    def cut(self, batch: Batch) -> Tensor:
        stride = min(self.config.patch_size, self.config.max_length or self.config.patch_size)
        return batch.segments.positions % stride == 0


@dataclass(frozen=True, kw_only=True)
class SpaceConfig(PatcherConfig):
    kind: str = "space"
    patch_size: float | None = None  # If set, the `max_length` that comes nearest to it is found.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "patch_size")

    @property
    def needs_sample(self) -> bool:
        return bool(self.patch_size) and self.max_length is None

    @property
    def expected_patch_size(self) -> float:
        return self.patch_size or super().expected_patch_size

    def unused_keys(self) -> dict[str, str]:
        return {"patch_size": "patcher.max_length is given"} if self.max_length else {}

    def build(self, inputs: PatcherInputs) -> "SpacePatcher":
        return SpacePatcher(self)

    def resized(self, patch_size: float) -> Self:
        return replace(self, patch_size=patch_size, max_length=None)


@cache
def _space_like(device: torch.device) -> Tensor:
    """By id: anything but an ASCII letter, a digit or a UTF-8 continuation byte."""
    in_word = [bytes([byte]).isalnum() or 0x80 <= byte < 0xC0 for byte in range(256)]
    return ~torch.tensor([False] * BYTE_OFFSET + in_word, device=device)


class SpacePatcher(Patcher):
    """A patch ends with the first space-like byte after a word."""

    config: SpaceConfig
    forgets_finished_patches = True

    def __init__(self, config: SpaceConfig) -> None:
        super().__init__()
        self.config = config

    def cut(self, batch: Batch) -> Tensor:
        space = _space_like(batch.inputs.device).index_select(0, batch.inputs)
        return space & ~space.roll(1)

    def fit(self, sample: Batch) -> None:
        if self.config.needs_sample:
            ends, wanted = self(sample), len(sample) / (self.config.patch_size or 1)
            best = min(_MAX_LENGTHS, key=lambda most: abs(int(cap_length(ends, most).sum()) - wanted))
            self.config = replace(self.config, max_length=best)
