"""The entropy of each next byte, by a small model or by a table made from one."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from blt.batch import BYTE_OFFSET, VOCAB_SIZE, Batch, Segments
from blt.errors import require
from blt.models.base import Model, ModelConfig
from blt.models.byte_cnn import ByteCNNConfig
from blt.nn.kernels.fused import entropy_of

NEWLINE = ord("\n") + BYTE_OFFSET


class EntropyTable(nn.Module):
    """The entropy of a two-byte model after every pair of ids."""

    def __init__(self) -> None:
        super().__init__()
        self.table: Tensor
        self.register_buffer("table", torch.empty(VOCAB_SIZE, VOCAB_SIZE))

    def lookup(self, ids: Tensor, segments: Segments) -> Tensor:
        previous = ids.roll(1).masked_fill_(segments.starts, 0)
        return self.table.flatten().index_select(0, ids.add(previous, alpha=VOCAB_SIZE))


EntropySource = Model | EntropyTable


def fits_a_table(config: ModelConfig) -> bool:
    return type(config) is ByteCNNConfig


@torch.no_grad()
def entropy_source(model: Model) -> EntropySource:
    """What a patcher keeps of a stage 1 model."""
    config = model.config
    require(not config.needs_patches, f"A model of kind {config.kind} cannot serve as an entropy model.")
    if not fits_a_table(config):
        return model.eval()
    ids, source = torch.arange(VOCAB_SIZE, device=model.device), EntropyTable()
    source.table = entropy_of(model.logits(torch.cartesian_prod(ids, ids))).view_as(source.table)  # type: ignore[operator]
    return source


@dataclass(frozen=True)
class EntropyPass:
    source: EntropySource
    reset_at_newline: bool = False
    in_bf16: bool = False  # For a run's data, on a GPU. Scoring and generation always use fp32.

    @property
    def model(self) -> Model | None:
        """None for a table, which is too cheap for its entropies to be worth storing."""
        return self.source if isinstance(self.source, Model) else None

    def segments(self, batch: Batch) -> Segments:
        """The model's contexts. After a reset, the newline is the first byte that it sees."""
        return (
            batch.segments.split_before(batch.inputs == NEWLINE) if self.reset_at_newline else batch.segments
        )

    def once_for_each_start(self, batch: Batch) -> Tensor:
        """The entropies, in less time where segments begin alike."""
        if self.model is None or self.reset_at_newline:
            return self(batch)
        shorter, sources = self.model.with_shared_prefixes(batch)
        return self(shorter)[sources]

    @torch.no_grad()
    def __call__(self, batch: Batch) -> Tensor:
        """[n], whatever precision the model around it trains in."""
        segments = self.segments(batch)
        if isinstance(self.source, EntropyTable):
            return self.source.lookup(batch.inputs, segments)
        with torch.autocast(batch.inputs.device.type, torch.bfloat16, enabled=self.in_bf16):
            output = self.source(replace(batch, segments=segments))
            return entropy_of(getattr(output, "logits", output))

    def flops_per_byte(self) -> float:
        return self.model.config.flops_per_byte(1.0) if self.model else 0.0
