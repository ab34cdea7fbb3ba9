"""The interface of every way of patching."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from blt.batch import Batch
from blt.errors import require_positive
from blt.nn.layers import TensorModule
from blt.patching.rules import cap_length


@dataclass(frozen=True, kw_only=True)
class PatcherConfig:
    kind: str = "custom"
    max_length: int | None = None

    def __post_init__(self) -> None:
        require_positive(self, "max_length")


class Patcher(TensorModule):
    """Says, for each position of a batch, whether a patch ends with it. Subclasses implement `cut`."""

    config: PatcherConfig = PatcherConfig()

    # True if `cut` needs no input or entropy from before the latest patch end. Generation then shows
    # it only that much, instead of the whole window at every byte.
    forgets_finished_patches: ClassVar[bool] = False

    def cut(self, batch: Batch) -> Tensor:
        """[n] booleans. Entry i may depend only on the inputs of its segment up to i."""
        raise NotImplementedError

    def forward(self, batch: Batch) -> Tensor:
        ends = self.cut(batch) | batch.segments.starts
        return cap_length(ends, self.config.max_length) if self.config.max_length else ends

    def patch(self, batch: Batch) -> Batch:
        return batch.with_patches(self(batch))
