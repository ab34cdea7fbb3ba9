"""Decides which steps get a row in the log, and numbers the rows."""

from typing import Any

from lightning.pytorch import Callback, Trainer

from blt.training.callbacks.stopping import StopOnSignal
from blt.training.config import RunConfig
from blt.training.module import Module


class Cadence(Callback):
    """Every `log_every`-th step, and any that validates, saves, samples or stops: no row straddles a resume."""

    def __init__(self, config: RunConfig, stop: StopOnSignal) -> None:
        self.config, self.stop = config.trainer, stop
        self.intervals = (self.config.valid_every, self.config.checkpoint_every, config.watch_every)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        trainer.log_every_n_steps = self.config.log_every  # type: ignore[attr-defined]

    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        if not module.has_stepped:
            return
        step = trainer.global_step
        if self.stop.agreed or any(step % every == 0 for every in self.intervals):
            trainer.log_every_n_steps = 1  # type: ignore[attr-defined]
        # This makes Lightning log and validate after the last step too.
        trainer.should_stop |= step == trainer.max_steps
        module.log_exactly({"step": step})  # Lightning's own number is that of the steps before this one.

    def on_validation_epoch_end(self, trainer: Trainer, module: Module) -> None:  # type: ignore[override]
        module.log_exactly({"step": trainer.global_step}, on_epoch=True)
