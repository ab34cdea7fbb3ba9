"""A gated short convolution, to stand in place of attention in any stack.

python train.py experiment=smoke --config-dir examples/configs +mixer@model.decoder.mixer=gated_convolution
"""

import torch
from torch import Tensor, nn

import blt


class GatedConvolution(blt.Mixer):
    def __init__(self, config: blt.TransformerConfig, layer: int, taps: int = 4) -> None:
        super().__init__(config, layer)
        self.reach = self.taps = taps  # With `reach`, generation shows `mix` only that many positions.
        self.gate_and_value = nn.Linear(config.width, 2 * config.width)
        self.kernel = nn.Parameter(torch.randn(config.width, taps) / taps)

    def mix(self, x: Tensor, segments: blt.Segments) -> Tensor:
        gate, value = self.gate_and_value(x).chunk(2, dim=1)
        return torch.sigmoid(gate) * (segments.recent(value, self.taps) * self.kernel).sum(2)

    def flops(self, length: float) -> float:
        return 2 * self.config.width * (2 * self.config.width + self.taps)
