"""One stage of H-Net (arXiv:2507.07955, section 2.2): the way down to its chunks, which BLT calls patches, and back up."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import PatchLayout, Segments
from blt.models.hnet.config import StageConfig
from blt.nn.config import TransformerConfig
from blt.nn.kernels import scan
from blt.nn.kernels.by_patch import max_by_patch, sum_by_patch
from blt.nn.layers import Bias, RMSNorm, StepModule, TensorModule, identity, linear, starting_at
from blt.nn.mixers.base import MixContext
from blt.nn.transformer import Transformer

_LEAST_SHARE = 1e-4


class Router(TensorModule):
    """The less a state resembles the one before it, the likelier a patch is to end there."""

    layers_in_steps = ("previous", "current")

    def __init__(self, width: int) -> None:
        super().__init__()
        self.previous, self.current = identity(width), identity(width)

    def forward(self, previous: Tensor, current: Tensor, starts: Tensor) -> Tensor:
        """[n] chances. A patch ends where its chance is above a half."""
        a, b = (F.normalize(each.float(), dim=1) for each in (self.previous(previous), self.current(current)))
        return ((1 - (a * b).sum(1)) / 2).clamp(0, 1).masked_fill(starts, 1)


@dataclass(frozen=True)
class Chunks:
    states: Tensor  # [n, width]: the encoder's
    segments: Segments
    layout: PatchLayout
    chances: Tensor | None  # [n]. None where a rule has cut.

    @property
    def last(self) -> Tensor:
        """[slots]: the position whose state stands for each patch."""
        own = self.layout.own
        return max_by_patch(torch.arange(own.shape[0], device=own.device), own, self.layout.slots)

    def smoothed(self, inner: Tensor) -> Tensor:
        """[slots, width]. An unsure end keeps more of the patch before, so the loss can tell whether it should stay."""
        if self.chances is None:
            return inner
        log_decays, values = blend(self.chances[self.last], inner)
        with torch.autocast(inner.device.type, enabled=False):
            return scan.fading_sums(scan.restarting(log_decays, self.layout.segments.starts), values)[:, 0]

    def spread(self, smoothed: Tensor) -> Tensor:
        """[n, width]: the latest patch that has ended, times a 1 that has the gradient of the router's confidence."""
        read = smoothed.index_select(0, self.layout.read)
        if self.chances is None or not self.chances.requires_grad:
            return read
        confidence = torch.where(self.layout.ends, self.chances, 1 - self.chances)
        return read * (1 + (confidence - confidence.detach()))[:, None]

    def ratio_losses(self, target: float, groups: Tensor, count: int) -> Tensor:
        """[count]: for each group of positions, a loss that pulls its patches towards `target`, and is 1 there."""
        assert self.chances is not None
        columns = torch.stack([self.layout.ends, self.chances, torch.ones_like(self.chances)], dim=1)
        sums = sum_by_patch(columns, groups, count)
        ends, chances = (sums[:, :2] / sums[:, 2:].clamp(min=1)).unbind(1)
        return target / (target - 1) * ((target - 1) * ends * chances + (1 - ends) * (1 - chances))


def blend(chances: Tensor, inner: Tensor) -> tuple[Tensor, Tensor]:
    """The log decays and values whose fading sums are the smoothed states."""
    shares = chances.clamp(_LEAST_SHARE, 1 - _LEAST_SHARE)[:, None]
    return torch.log1p(-shares), (shares * inner)[:, None]


class Encoder(StepModule):
    layers_in_steps = ("transformer", "norm", "router", "widening")

    def __init__(self, config: StageConfig, inner_width: int, has_router: bool) -> None:
        super().__init__()
        self.transformer = Transformer(config.encoder)
        self.norm = RMSNorm(config.width, config.encoder.norm_eps)
        self.router = Router(config.width) if has_router else None
        added = inner_width - config.width
        self.widening = starting_at(torch.zeros, added) if added else None

    def forward(self, x: Tensor, context: MixContext) -> Tensor:
        return self.norm(self.transformer(x, context))

    def chances(self, states: Tensor, segments: Segments) -> Tensor | None:
        return self.router(states.roll(1, 0), states, segments.starts) if self.router else None

    def widened(self, states: Tensor) -> Tensor:
        """One learned vector fills the channels that the inner network has beyond these."""
        if self.widening is None:
            return states
        return torch.cat([states, self.widening.weight.expand(states.shape[0], -1)], dim=1)


class Decoder(StepModule):
    layers_in_steps = ("residual", "residual_bias", "transformer", "norm")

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

    def forward(self, states: Tensor, read: Tensor, context: MixContext) -> Tensor:
        return self.norm(self.transformer(self.input(states, read), context))


class Latent(StepModule):
    layers_in_steps = ("transformer", "norm")

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.transformer, self.norm = Transformer(config), RMSNorm(config.width, config.norm_eps)

    def forward(self, x: Tensor, context: MixContext) -> Tensor:
        return self.norm(self.transformer(x, context))
