"""Feeds a rank its batches. There is no state to save: a batch is a function of its index."""

import signal
from dataclasses import dataclass

import torch
from torch.utils.data import DataLoader, Dataset

from blt.batch import Batch
from blt.data.rows import Mixture, StepShape
from blt.patching.base import Patcher
from blt.training.launch import STOP_SIGNALS


@dataclass
class Batches(Dataset[Batch]):
    mixture: Mixture
    shape: StepShape
    rank: int
    patcher: Patcher | None  # None leaves patching, if any, to the training device.

    @torch.no_grad()
    def __getitem__(self, micro_step: int) -> Batch:
        batch = self.mixture.batch(self.shape.indices(micro_step, self.rank))
        return self.patcher.patch(batch) if self.patcher else batch

    def loader(self, steps: range, workers: int, device: torch.device) -> DataLoader[Batch]:
        micro_steps = range(steps.start * self.shape.accumulation, steps.stop * self.shape.accumulation)
        return DataLoader(
            self,
            batch_size=None,
            sampler=micro_steps,
            num_workers=workers,
            # Lightning shuts down only such workers after an error, and these ignore SIGTERM.
            persistent_workers=workers > 0,
            pin_memory=device.type == "cuda",
            worker_init_fn=_outlive_stop_signals,
        )


def _outlive_stop_signals(_: int) -> None:
    """The trainer needs one more batch before it can save and stop."""
    for each in STOP_SIGNALS:
        signal.signal(each, signal.SIG_IGN)
