"""The one LightningModule, which trains every model."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from blt import ranks
from blt.batch import Batch
from blt.data.rows import StepShape
from blt.errors import require
from blt.inference.language_model import LanguageModel
from blt.training.optimizer import Optimizer, lr_factor


class StepResult(NamedTuple):
    """Sums over all of a step's rows, on all ranks."""

    nats: float
    targets: float
    byte_nats: float
    bytes: float
    positions: float
    patches: float
    signal: float  # The sum of the stop signals that ranks have received.
    grad_norm: float


@dataclass
class Totals:
    positions: float = 0.0
    patches: float = 0.0
    flops: float = 0.0
    seconds: float = 0.0


class Training(LightningModule):
    def __init__(self, lm: LanguageModel, optimizer: Optimizer, shape: StepShape, steps: int) -> None:
        super().__init__()
        self.lm, self.model = lm, lm.model
        self.optimizer, self.shape, self.steps = optimizer, shape, steps
        self.step, self.totals = 0, Totals()
        self.signals: list[int] = []
        self.results: list[StepResult] = []  # Since they were last logged.
        self._sums: list[Tensor] = []
        self._on_device: list[Tensor] = []

    def configure_model(self) -> None:
        """The model arrives built and sharded; Lightning's strategy only wants this method to exist."""

    def configure_optimizers(self) -> Optimizer:
        return self.optimizer

    def transfer_batch_to_device(self, batch: Batch, device: torch.device, dataloader_idx: int) -> Batch:
        batch = batch.to(device, non_blocking=True)
        return batch if batch.patches else self.lm.prepare(batch)

    def training_step(self, batch: Batch) -> Tensor:
        losses, is_byte = self.model.losses(batch), batch.scored_bytes
        nats = (losses * batch.scored).sum()
        with torch.no_grad():
            real = not batch.is_filler
            counts = (len(batch) * real, batch.patches.count * real if batch.patches else 0)
            sums = (nats, batch.scored.sum(), (losses * is_byte).sum(), is_byte.sum())
            self._sums.append(torch.stack([each.double() for each in (*sums, *map(self._number, counts))]))
        # Lightning averages over passes and ranks, so the step's gradient is that of nats / full_step.
        return nats * (self.shape.accumulation * self.shape.ranks / self._full_step)

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        stop = self._number(self.signals[0] if self.signals else 0)
        sums = ranks.summed(torch.cat([torch.stack(self._sums).sum(0), stop[None]]))
        self._sums.clear()
        # Only now is the number of real targets known.
        norm = self.optimizer.scale_and_clip((self._full_step / sums[1].clamp(min=1)).float())
        self.optimizer.set_lr_factor(lr_factor(self.optimizer.config, self.step, self.steps))
        self._on_device.append(torch.cat([sums, norm.double()[None]]))
        self.step += 1

    def settle(self) -> None:
        """Wait for the device, take in the steps since the last call, and stop at any that diverged."""
        pending, self._on_device = self._on_device, []
        for step, values in enumerate(pending, self.step - len(pending) + 1):
            result = StepResult(*values.tolist())
            self.require_finite(result.nats, "The loss", step)
            self.require_finite(result.grad_norm, "The gradient", step)
            patch_size = result.positions / result.patches if result.patches else 1.0
            self.totals.positions += result.positions
            self.totals.patches += result.patches
            self.totals.flops += 3 * result.positions * self.model.config.flops_per_byte(patch_size)
            self.results.append(result)

    def require_finite(self, value: float, what: str, step: int | None = None) -> None:
        require(
            math.isfinite(value),
            f"{what} is {'NaN' if math.isnan(value) else 'infinite'} at step {step or self.step}: training has "
            "diverged. Earlier checkpoints are whole; lower optimizer.lr and run again.",
        )

    @property
    def _full_step(self) -> int:
        return self.shape.rows * self.model.config.context

    def _number(self, value: float) -> Tensor:
        return torch.full((), value, dtype=torch.float64, device=self.device)
