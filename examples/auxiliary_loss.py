"""A BLT whose latent transformer also learns to predict the byte after each patch by itself.

python train.py experiment=smoke +model._target_=examples.auxiliary_loss.GuessingBLTConfig
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import nn

import blt


@dataclass(frozen=True, kw_only=True)
class GuessingBLTConfig(blt.BLTConfig):
    guess_weight: float = 0.3

    def build(self) -> "GuessingBLT":
        return GuessingBLT(self)


class GuessingBLT(blt.BLT):
    def __init__(self, config: GuessingBLTConfig) -> None:
        super().__init__(config)
        self.guess_weight = config.guess_weight
        self.guess_head = nn.Linear(config.latent.width, 260)

    def forward(self, batch: blt.Batch) -> blt.Output:  # type: ignore[override]
        byte_states, patch_states = self.encoder(batch)
        patch_states = self.latent(patch_states, batch.layout)
        logits = self.decoder(byte_states, patch_states, batch)

        guesses = self.guess_head(patch_states)[batch.layout.read]
        losses = F.cross_entropy(guesses.float(), batch.targets, reduction="none")
        counted = batch.layout.ends & batch.scored
        # A sum and a count, not a mean, so that ranks and accumulation change nothing.
        term = blt.Term((losses * counted).sum(), counted.sum(), self.guess_weight)
        return blt.Output(logits, terms={"guess": term})
