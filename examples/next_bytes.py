"""A pretrained BLT that also learns to predict the next four bytes at once, with a head for each after the first.

python train.py experiment=smoke init_from=RUN +model._target_=examples.next_bytes.NextBytesConfig
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn

import blt


@dataclass(frozen=True, kw_only=True)
class NextBytesConfig(blt.BLTConfig):
    bytes_ahead: int = 4
    head_weight: float = 0.1

    def build(self) -> "NextBytesBLT":
        return NextBytesBLT(self)


class NextBytesBLT(blt.BLT):
    config: NextBytesConfig

    def __init__(self, config: NextBytesConfig) -> None:
        super().__init__(config)
        self.heads = nn.ModuleList(
            nn.Linear(config.decoder.width, 260) for _ in range(config.bytes_ahead - 1)
        )

    def extra_terms(self, output: blt.Output, batch: blt.Batch) -> dict[str, blt.Term]:
        terms = {}
        for distance, head in enumerate(self.heads, start=1):
            # Each target is guessed from the decoder's state so many positions before, if that is in its segment.
            logits = head(output.states["bytes"]).roll(distance, 0)
            counted = batch.scored & (batch.segments.positions >= distance)
            losses = F.cross_entropy(logits.float(), batch.targets, reduction="none")
            terms[f"byte_{distance + 1}"] = blt.Term((losses * counted).sum(), weight=self.config.head_weight)
        return terms
