"""Patches from the entropy of a small model's predictions."""

import math
from dataclasses import dataclass, replace
from typing import Literal, Self

from torch import Tensor

from blt.batch import VOCAB_SIZE, Batch
from blt.errors import require
from blt.patching.base import Patcher, PatcherConfig, PatcherInputs
from blt.patching.entropy_model import EntropyPass, EntropySource
from blt.patching.threshold import TOLERANCE, accumulate, calibrate, patch_size, rises


class EntropyRule(Patcher):
    """A patcher whose `cut` reads `batch.entropies`. Stage 1, the store and the cache are seen to."""

    source: EntropySource
    reset_at_newline: bool = False

    def entropy_pass(self) -> EntropyPass:
        return EntropyPass(self.source, self.reset_at_newline)

    def entropies(self, batch: Batch) -> Tensor:
        """[n]: of each position's prediction, in nats."""
        return self.entropy_pass()(batch)

    def with_entropies(self, batch: Batch) -> Batch:
        return batch.with_entropies(self.entropies(batch)) if batch.entropies is None else batch

    def forward(self, batch: Batch) -> Tensor:
        return super().forward(self.with_entropies(batch))

    def patch(self, batch: Batch) -> Batch:
        return super().patch(self.with_entropies(batch))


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

    def build(self, inputs: PatcherInputs) -> "EntropyPatcher":
        return EntropyPatcher(self, inputs.entropy_source(), inputs.calibration_tolerance)

    def resized(self, patch_size: float) -> Self:
        return replace(self, patch_size=patch_size, threshold=None)

    @property
    def needs_entropy_model(self) -> bool:
        return True

    @property
    def needs_sample(self) -> bool:
        return self.threshold is None

    @property
    def expected_patch_size(self) -> float:
        return self.patch_size

    def unused_keys(self) -> dict[str, str]:
        unused = {} if self.rule == "combined" else {"min_rise": "only the combined rule reads it"}
        return unused | ({} if self.threshold is None else {"patch_size": "patcher.threshold is given"})


class EntropyPatcher(EntropyRule):
    config: EntropyConfig
    forgets_finished_patches = True

    def __init__(self, config: EntropyConfig, source: EntropySource, tolerance: float = TOLERANCE) -> None:
        super().__init__()
        self.config, self.reset_at_newline, self.tolerance = config, config.reset_at_newline, tolerance
        self.source = source.requires_grad_(False)

    def cut(self, batch: Batch) -> Tensor:
        config, threshold, entropies = (
            self.config,
            self.config.threshold,
            self.with_entropies(batch).entropies,
        )
        assert threshold is not None, "fit first"
        assert entropies is not None
        match config.rule:
            case "global":
                return entropies > threshold
            case "monotonic":
                return rises(entropies) > threshold
            case "combined":
                return (entropies > threshold) & (rises(entropies) > config.min_rise)
            case "accumulated":
                return accumulate(entropies, batch.segments, threshold, config.max_length)

    def fit(self, sample: Batch) -> None:
        """Find the threshold that comes nearest to `patch_size`, unless one was given."""
        if self.config.threshold is not None:
            return
        sample, wanted = self.with_entropies(sample), self.config.patch_size
        most = (math.log(VOCAB_SIZE) + 1) * (2 * wanted if self.config.rule == "accumulated" else 1)
        threshold = calibrate(
            lambda at: patch_size(self.with_threshold(at), sample), wanted, most, self.tolerance
        )
        self.config = replace(self.config, threshold=threshold)

    def only_threshold(self) -> float | None:
        return self.config.threshold if self.config.rule == "global" else None

    def with_threshold(self, threshold: float) -> "EntropyPatcher":
        return type(self)(replace(self.config, threshold=threshold), self.source)

    def log_line(self, patch_size: float) -> str:
        return f"Patches average {patch_size:.2f} bytes, at threshold {self.config.threshold:.4f}."

    def entropy_level(self) -> float | None:
        return self.config.threshold if self.config.rule in ("global", "combined") else None

    def thresholds_to_plot(self) -> list[float]:
        step = {"accumulated": 1.0, "monotonic": 0.125}.get(self.config.rule, 0.2)
        return [step * index for index in range(21)]
