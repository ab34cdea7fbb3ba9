"""A BLT with a causal convolution over the encoder's byte states.

python train.py experiment=smoke +model._target_=examples.convolution.ConvBLTConfig
"""

from dataclasses import dataclass

from torch import Tensor, nn

import blt


@dataclass(frozen=True, kw_only=True)
class ConvBLTConfig(blt.BLTConfig):
    taps: int = 4

    def build(self) -> "ConvBLT":
        return ConvBLT(self)

    def flops_per_byte(self, patch_size: float) -> float:
        return super().flops_per_byte(patch_size) + 2 * self.taps * self.encoder.width**2


class ConvBLT(blt.BLT):
    def __init__(self, config: ConvBLTConfig) -> None:
        super().__init__(config)
        self.taps = config.taps
        self.convolution = nn.Conv1d(config.encoder.width, config.encoder.width, config.taps)

    def forward(self, batch: blt.Batch) -> Tensor:
        byte_states, patch_states = self.encoder(batch)
        # [n, width, taps]: each position's last few states, and zeros before its document began.
        recent = batch.segments.recent(byte_states, self.taps)
        byte_states = byte_states + self.convolution(recent).squeeze(2)
        patch_states = self.latent(patch_states, batch.layout)
        return self.decoder(byte_states, patch_states, batch)
