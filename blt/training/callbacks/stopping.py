"""Stops all ranks at the same step when any of them gets SIGTERM, SIGUSR2 or Ctrl-C."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from blt.distributed import ranks
from blt.distributed.signals import keep_exit_status, on_stop_signals
from blt.training.module import Module

log = logging.getLogger(__name__)


class StopOnSignal(Callback):
    def __init__(self, resume_from: Path, save: Callable[[Trainer, Module], None]) -> None:
        self.resume_from, self.save = resume_from, save
        self.received = self.agreed = 0

    def listen(self, trainer: Trainer) -> None:
        # Lightning's own handler would exit with status 0 and save nothing, or upset the ranks' collectives.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        # Before each pass it would also broadcast that handler's flag, and wait for the GPU to read it.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]

        def note(number: int, _: Any) -> None:
            self.received = self.received or number

        on_stop_signals(note)

    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        if module.has_stepped:
            self.agree()

    def on_train_batch_start(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        """By now the step before has been logged and validated."""
        if self.agreed:
            self.save(trainer, module)
            self.exit(trainer.global_step)

    def agree(self) -> int:
        """The signal that some rank has received, or 0. All ranks must call this together."""
        each = torch.zeros(ranks.world_size(), dtype=torch.int64)
        each[ranks.rank()] = self.received
        self.agreed = int(ranks.summed(each).max())
        return self.agreed

    def exit(self, step: int) -> None:
        if ranks.world_size() > 1:
            keep_exit_status()
        log.warning(f"Stopped after step {step}. To resume, add run_dir={self.resume_from} to the command.")
        raise SystemExit(128 + self.agreed)
