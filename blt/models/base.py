"""What the trainer, the scorer and the generator need from any model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import Batch
from blt.errors import require
from blt.nn.layers import TensorModule, initial_weights


@dataclass(frozen=True, kw_only=True)
class ModelConfig(ABC):
    kind: str
    context: int  # Positions in a training row, and in a window when scoring longer text.

    needs_patches: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require(
            self.context >= 2 and self.context % 2 == 0,
            f"context must be even and at least 2, since windows advance by half of it, not {self.context}",
        )

    @abstractmethod
    def build(self) -> "Model":
        """The model, with its weights not yet filled."""

    @abstractmethod
    def flops_per_byte(self, patch_size: float) -> float:
        """The matrix products of a forward pass over full rows. Training costs three times this."""


class ModelCache(Protocol):
    """A model's state while it generates several sequences, its rows."""

    def fill(self, row: int, batch: Batch) -> Tensor:
        """Start the row afresh with one parallel pass. Returns [n, vocab] logits."""

    def extend(self, rows: Sequence[int], ids: list[list[int]], ends: list[list[bool]]) -> Tensor:
        """Add one id to each of many rows, or many ids to one. Returns [rows · count, vocab] logits."""

    def rewind(self, row: int, count: int) -> None:
        """Take back the row's last ids, no more than the cache's slack."""


class Model(TensorModule, ABC):
    config: ModelConfig

    @abstractmethod
    def forward(self, batch: Batch) -> Tensor:
        """Next-id logits, one row per position."""

    @abstractmethod
    def new_cache(self, rows: int, capacity: int, slack: int = 0) -> ModelCache: ...

    def losses(self, batch: Batch) -> Tensor:
        """[n]: each target's negative log-probability in nats, scored or not."""
        return F.cross_entropy(self(batch).float(), batch.targets, reduction="none")

    def losses_and_hits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The losses, and whether each target was the likeliest id."""
        logits = self(batch).float()
        return F.cross_entropy(logits, batch.targets, reduction="none"), logits.argmax(-1) == batch.targets

    def initialize(self, seed: int) -> Self:
        self.load_state_dict(dict(initial_weights(self, seed, self.device)))
        return self

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device
