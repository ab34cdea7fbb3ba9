"""For a model that chooses its own patches: ends its run when the budget is spent, and watches its routers."""

import logging
from typing import Any

from lightning.pytorch import Callback, Trainer

from blt.training.module import Module

log = logging.getLogger(__name__)

# The least factor between a patch size and its target, and the share of the run from which that is a fault.
_DRIFT, _COLLAPSE = (1.25, 0.5), (2.5, 0.2)
_FIRST_JUDGED_STEP = 100


class Spending(Callback):
    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        if module.budget and module.has_stepped:
            steps = module.budget.steps(trainer.global_step, module.tally.read().flops)
            trainer.fit_loop.epoch_loop.max_steps = steps


class RouterWatch(Callback):
    def __init__(self) -> None:
        self.said: set[tuple[str, str]] = set()

    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        step = trainer.global_step
        if not module.writes_row or step < _FIRST_JUDGED_STEP:
            return
        for key, target in zip(
            ("patch_size", "inner_patch_size"), module.model.config.patch_targets, strict=False
        ):
            size = float(trainer.callback_metrics[key])
            fault = target and fault_of(size, target, step / trainer.max_steps)
            if fault and (key, fault) not in self.said:
                self.said.add((key, fault))
                log.warning(
                    f"Warning: the router has {fault}: at step {step}, {key} is {size:.2f} against a target of "
                    f"{target:g}. Raise model.ratio_weight, or lower the learning rate."
                )


def fault_of(size: float, target: float, progress: float) -> str | None:
    off = max(size / target, target / size)
    if progress >= _COLLAPSE[1] and (off > _COLLAPSE[0] or size < 1 + (target - 1) / 20):
        return "collapsed"
    return "drifted" if progress >= _DRIFT[1] and off > _DRIFT[0] else None
