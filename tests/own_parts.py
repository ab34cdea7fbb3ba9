"""Parts as a researcher would write them, with every habit of torch that a framework could trip over."""

from dataclasses import dataclass

import torch
from lightning.pytorch import Callback
from torch import nn

import blt


@dataclass(frozen=True, kw_only=True)
class StockLayersConfig(blt.BLTConfig):
    def build(self):
        return StockLayers(self)


class StockLayers(blt.BLT):
    def __init__(self, config):
        super().__init__(config)
        self.extra, self.twin, self.unused = (nn.Linear(260, 260) for _ in range(3))
        self.twin.weight = self.extra.weight
        self.norm, self.dropout = nn.LayerNorm(260), nn.Dropout(0.1)
        self.gate = nn.Parameter(torch.tensor(0.25))
        self.rates = [each.item() for each in torch.linspace(0, 1, 3)]
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))
        self.register_buffer("noise", torch.randn(260), persistent=False)
        self.register_buffer("turn", torch.polar(torch.ones(260), torch.arange(260.0)))
        self.copy = nn.Parameter(
            self.decoder.norm.weight.detach().clone() * self.decoder.norm.weight.sum().item()
        )
        nn.init.constant_(self.extra.bias, 0.5)
        self.decoder.head.weight.data.mul_(2)

    def forward(self, batch):
        self.calls += self.training
        logits = super().forward(batch)
        return (
            logits
            + self.gate * self.twin(self.dropout(self.extra(self.norm(logits))))
            + self.noise
            + self.turn.imag
        )


@dataclass(frozen=True, kw_only=True)
class BigramConfig(blt.ModelConfig):
    def build(self):
        return Bigram()


class Bigram(blt.Model):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(260, 260)

    def forward(self, batch):
        return self.table(batch.inputs)


@dataclass(frozen=True, kw_only=True)
class OwnPatchesConfig(blt.BLTConfig):
    needs_patches = False

    def build(self):
        return OwnPatches(self)

    def flops_per_byte(self, patch_size):
        return super().flops_per_byte(patch_size)


class OwnPatches(blt.BLT):
    def forward(self, batch):
        batch = batch.with_patches(batch.segments.positions % 8 == 0)
        return blt.Output(super().forward(batch), layouts=(batch.layout,))


@dataclass(frozen=True, kw_only=True)
class RollingConfig(blt.BLTConfig):
    shift: int
    gain: float

    def build(self):
        return Rolling(self)


class Rolling(blt.BLT):
    """Reads the future, or with a positive shift the document before."""

    def __init__(self, config):
        super().__init__(config)
        self.gain = nn.Parameter(torch.tensor([config.gain]))

    def forward(self, batch):
        logits, shift = super().forward(batch), self.config.shift
        return logits + self.gain * nn.functional.pad(logits, (0, 0, shift, -shift))


class RunningMean(blt.Mixer):
    """Reaches to its segment's start, and says nothing of its cost."""

    has_feed_forward = False

    def mix(self, x, segments):
        sums = torch.cat([part.cumsum(0) for part in x.split(segments.lengths)])
        return sums / (segments.positions[:, None] + 1)


class AboveMedian(blt.EntropyRule):
    def fit(self, sample):
        self.register_buffer("level", sample.entropies.median() + 1e-3)

    def cut(self, batch):
        return batch.entropies > self.level


class ForgetsItsFit(blt.Patcher):
    stride = 2

    def fit(self, sample):
        self.stride = 3

    def cut(self, batch):
        return batch.segments.positions % self.stride == 0


class WithTrainedWeight(blt.Objective):
    def __init__(self):
        super().__init__()
        self.projection = nn.Linear(2, 2)


class SmallStates(blt.Objective):
    reads_states = True

    def forward(self, output, batch):
        term = blt.Term(output.states["bytes"].square().sum(), len(batch), weight=0.01)
        return super().forward(output, batch) | {"size": term}


class Faulty(Callback):
    def on_train_start(self, *_):
        open("no such file")  # noqa: PTH123, SIM115
