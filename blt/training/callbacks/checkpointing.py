"""Saves a checkpoint every so many steps, and when any rank gets SIGTERM, SIGUSR2 or Ctrl-C."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint

from blt.distributed import ranks
from blt.distributed.sharding import local
from blt.distributed.signals import keep_exit_status, on_stop_signals
from blt.io.files import require_locks
from blt.training.checkpoints import Checkpoints, Progress
from blt.training.lightning_internals import leave_signals_alone, set_step
from blt.training.metrics import Totals, require_finite
from blt.training.module import Module

log = logging.getLogger(__name__)


_ADDED = "on_save_checkpoint"  # Among the callbacks' states: what that hook has put into the checkpoint.


class PeriodicCheckpoint(Callback):
    def __init__(self, checkpoints: Checkpoints, every: int, resumed: Progress) -> None:
        self.checkpoints, self.every, self.resumed = checkpoints, every, resumed
        self.saved_step = resumed.step

    def restore(self, trainer: Trainer, module: Module) -> None:
        set_step(trainer, self.resumed.step)
        module.metrics.totals = Totals(**self.resumed.totals)

    def on_fit_start(self, trainer: Trainer, module: Module) -> None:  # type: ignore[override]
        for callback in _checkpoint_writers(trainer) if _ADDED in self.resumed.callbacks else ():
            callback.on_load_checkpoint(
                trainer, module, _checkpoint(trainer, module) | self.resumed.callbacks[_ADDED]
            )
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if state := self.resumed.callbacks.get(callback.state_key):
                callback.load_state_dict(state)

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        if (trainer.global_step // self.every + 1) * self.every < trainer.max_steps:
            self.checkpoints.expect_background_saves()

    def on_train_batch_start(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        """By now the step before has been logged and validated, and every callback has seen it."""
        require_locks()
        self.checkpoints.writer.check()
        if trainer.global_step % self.every == 0:
            self._start(trainer, module, in_background=True)

    def on_train_end(self, trainer: Trainer, module: Module) -> None:  # type: ignore[override]
        self.save(trainer, module, stopped_early=trainer.global_step < trainer.max_steps)

    def on_exception(self, *_: Any) -> None:
        self.checkpoints.writer.wait_quietly()

    def save(self, trainer: Trainer, module: Module, stopped_early: bool = False) -> None:
        """Returns once the checkpoint is on disk."""
        self._start(trainer, module, stopped_early=stopped_early)
        self.checkpoints.writer.wait()

    def _start(
        self, trainer: Trainer, module: Module, in_background: bool = False, stopped_early: bool = False
    ) -> None:
        step = trainer.global_step
        if step == self.saved_step:
            return
        totals = module.metrics.read()
        with torch.no_grad():
            size = torch.nn.utils.get_total_norm([local(weight) for weight in module.model.parameters()])
        require_finite(ranks.summed(size).item(), "A weight", step)
        states = {each.state_key: state for each in trainer.callbacks if (state := each.state_dict())}  # type: ignore[attr-defined]
        if writers := _checkpoint_writers(trainer):
            checkpoint = dict(ours := _checkpoint(trainer, module))
            for callback in writers:
                callback.on_save_checkpoint(trainer, module, checkpoint)
            states[_ADDED] = {key: value for key, value in checkpoint.items() if value is not ours.get(key)}
        self.checkpoints.save(Progress(step, asdict(totals), stopped_early, states), in_background)
        self.saved_step = step


def _checkpoint_writers(trainer: Trainer) -> list[Callback]:
    """The callbacks that keep state in a checkpoint itself, as Lightning's WeightAveraging does."""
    return [
        each
        for each in trainer.callbacks  # type: ignore[attr-defined]
        if not isinstance(each, Checkpoint)
        and any(
            getattr(type(each), hook) is not getattr(Callback, hook)
            for hook in (_ADDED, "on_load_checkpoint")
        )
    ]


def _checkpoint(trainer: Trainer, module: Module) -> dict[str, Any]:
    """What they would find in one of Lightning's."""
    return {
        "global_step": trainer.global_step,
        "epoch": trainer.current_epoch,
        "state_dict": module.state_dict(),
    }


class StopOnSignal(Callback):
    def __init__(self, resume_from: Path, save: Callable[[Trainer, Module], None]) -> None:
        self.resume_from, self.save = resume_from, save
        self.received = self.agreed = 0

    def listen(self, trainer: Trainer) -> None:
        leave_signals_alone(trainer)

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
