"""Logs how fast training goes. Validation and saving are left out of the time."""

import time
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from blt.training.acceleration import matmul_rate
from blt.training.module import Module
from blt.training.tally import Totals


class Throughput(Callback):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.started: tuple[float, Totals] | None = None

    def on_train_start(self, trainer: Trainer, module: Module) -> None:  # type: ignore[override]
        self.peak_rate = matmul_rate(module.device, self.dtype) * trainer.world_size

    def on_train_batch_start(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        self.started = self.started or (time.perf_counter(), replace(module.tally.totals))

    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        if not (module.writes_row and self.started):
            return
        totals, (clock, before), self.started = module.tally.read(), self.started, None
        seconds = time.perf_counter() - clock
        totals.seconds += seconds
        metrics = {"bytes_per_second": (totals.positions - before.positions) / seconds}
        if module.tally.flops_per_byte:
            rate = (totals.flops - before.flops) / seconds
            metrics |= {"flops_per_second": rate, "utilisation": rate / self.peak_rate}
        module.log_exactly(metrics)
