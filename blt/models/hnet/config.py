"""H-Net's sizes, and the rates that follow from them."""

import math
from dataclasses import dataclass
from itertools import pairwise

from blt.errors import require
from blt.models.base import ModelConfig
from blt.nn.config import TransformerConfig
from blt.nn.hash_embedding import NO_NGRAMS, NgramConfig

_BYTES_PER_TOKEN = 4.6  # The paper's rates are relative to those of a token model.


@dataclass(frozen=True)
class StageConfig:
    encoder: TransformerConfig
    decoder: TransformerConfig
    patch_size: float  # The target, in this stage's own positions.

    def __post_init__(self) -> None:
        require(
            self.decoder.width == self.width,
            f"decoder.width ({self.decoder.width}) must equal encoder.width ({self.width})",
        )

    @property
    def width(self) -> int:
        return self.encoder.width


@dataclass(frozen=True, kw_only=True)
class HNetSizes(ModelConfig):
    encoder: TransformerConfig
    latent: TransformerConfig
    decoder: TransformerConfig
    middle: StageConfig | None = None  # A second stage, which cuts the first one's patches.
    ngrams: NgramConfig = NO_NGRAMS
    ratio_weight: float = 0.03
    rates_by_stage: bool = True
    # The run's patcher decides these two.
    has_router: bool = True
    target_patch_size: float = 4.5

    def __post_init__(self) -> None:
        super().__post_init__()
        require(0 <= self.ratio_weight < math.inf, f"ratio_weight must be 0 or more, not {self.ratio_weight}")
        require(
            all(1 < each < math.inf for each in self.patch_targets if each is not None),
            "a router's patch_size must be above 1",
        )
        require(
            all(outer <= inner for outer, inner in pairwise(self.widths)),
            f"widths cannot shrink from the bytes inwards, and these are {', '.join(map(str, self.widths))}",
        )

    @property
    def stages(self) -> list[StageConfig]:
        """From the bytes inwards."""
        first = StageConfig(self.encoder, self.decoder, self.target_patch_size)
        return [first, self.middle] if self.middle else [first]

    @property
    def widths(self) -> list[int]:
        return [*(stage.width for stage in self.stages), self.latent.width]

    @property
    def patch_targets(self) -> tuple[float | None, ...]:
        first, *rest = (stage.patch_size for stage in self.stages)
        return first if self.has_router else None, *rest

    def rate_at(self, depth: int) -> float:
        """The paper's appendix C: a level learns faster the more positions it sees, and the narrower it is."""
        share = 1 / math.prod(stage.patch_size for stage in self.stages[:depth])
        return math.sqrt(_BYTES_PER_TOKEN * share * self.latent.width / self.widths[depth])
