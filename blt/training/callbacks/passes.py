"""Logs how often training has gone over each source."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from blt.training.data_module import DataModule
from blt.training.module import Module


def passes(data: DataModule, steps: int) -> dict[str, float]:
    counts = data.mixture.passes(steps * data.config.rows_per_step)
    names = [f"passes/{name}" for name in data.corpora] if len(counts) > 1 else ["passes"]
    return dict(zip(names, counts, strict=True))


class Passes(Callback):
    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        if module.writes_row and module.data:
            module.log_exactly(passes(module.data, trainer.global_step))
