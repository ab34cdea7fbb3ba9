"""The two halves of a stage: the way down to its patches, and the way back up."""

import torch
from torch import Tensor, nn

from blt.batch import Segments
from blt.models.hnet.chunking import Router
from blt.models.hnet.sizes import StageConfig
from blt.nn.config import TransformerConfig
from blt.nn.layers import Bias, RMSNorm, linear, starting_at
from blt.nn.mixers.base import Span
from blt.nn.transformer import Transformer


class Encoder(nn.Module):
    def __init__(self, config: StageConfig, inner_width: int, has_router: bool) -> None:
        super().__init__()
        self.transformer = Transformer(config.encoder)
        self.norm = RMSNorm(config.width, config.encoder.norm_eps)
        self.router = Router(config.width) if has_router else None
        added = inner_width - config.width
        self.widening = starting_at(torch.zeros, added) if added else None

    def forward(self, x: Tensor, span: Span) -> Tensor:
        return self.norm(self.transformer(x, span))

    def chances(self, states: Tensor, segments: Segments) -> Tensor | None:
        return self.router(states.roll(1, 0), states, segments.starts) if self.router else None

    def widened(self, states: Tensor) -> Tensor:
        """One learned vector fills the channels that the inner network has beyond these."""
        if self.widening is None:
            return states
        return torch.cat([states, self.widening.weight.expand(states.shape[0], -1)], dim=1)


class Decoder(nn.Module):
    def __init__(self, config: StageConfig) -> None:
        super().__init__()
        self.width = config.width
        self.residual, self.residual_bias = linear(self.width, self.width, zero=True), Bias(self.width)
        self.transformer = Transformer(config.decoder)
        self.norm = RMSNorm(self.width, config.decoder.norm_eps)

    def input(self, states: Tensor, read: Tensor) -> Tensor:
        """From the encoder's states, and what each position reads of the inner network."""
        with torch.autocast(states.device.type, enabled=False):
            return (read + self.residual_bias(self.residual(states))).to(states.dtype)

    def forward(self, states: Tensor, read: Tensor, span: Span) -> Tensor:
        return self.norm(self.transformer(self.input(states, read), span))


class Latent(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.transformer, self.norm = Transformer(config), RMSNorm(config.width, config.norm_eps)

    def forward(self, x: Tensor, span: Span) -> Tensor:
        return self.norm(self.transformer(x, span))
