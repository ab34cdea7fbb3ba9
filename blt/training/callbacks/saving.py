"""Saves a checkpoint every so many steps, and puts a Trainer back where one left off."""

from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint

from blt.distributed import ranks
from blt.distributed.sharding import local
from blt.files import require_locks
from blt.training.checkpoints import Checkpoints, Progress
from blt.training.module import Module
from blt.training.tally import Totals, require_finite

_ADDED = "on_save_checkpoint"  # Among the callbacks' states: what that hook has put into the checkpoint.


class Saving(Callback):
    def __init__(self, checkpoints: Checkpoints, every: int, resumed: Progress) -> None:
        self.checkpoints, self.every, self.resumed = checkpoints, every, resumed
        self.saved_step = resumed.step

    def restore(self, trainer: Trainer, module: Module) -> None:
        """Lightning's own restoring needs a checkpoint of its format, which cannot change its number of ranks."""
        loop, step = trainer.fit_loop.epoch_loop, self.resumed.step
        loop._batches_that_stepped = step
        steps, batches = (
            loop.automatic_optimization.optim_progress.optimizer.step.total,
            loop.batch_progress.total,
        )
        steps.ready = steps.completed = step
        batches.ready = batches.completed = step * trainer.accumulate_grad_batches
        module.tally.totals = Totals(**self.resumed.totals)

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
        totals = module.tally.read()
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
