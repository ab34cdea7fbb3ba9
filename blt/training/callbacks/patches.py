"""Watches a run's patches: a model's own against their target and its budget, and a patcher against changes."""

import logging
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from blt.errors import require
from blt.patching.base import Patcher
from blt.training.lightning_internals import set_max_steps
from blt.training.module import Module
from blt.training.patcher import PatchedData

log = logging.getLogger(__name__)

# The least factor between a patch size and its target, and the share of the run from which that is a fault.
_DRIFT, _COLLAPSE = (1.25, 0.5), (2.5, 0.2)
_FIRST_JUDGED_STEP = 100


class StopAtBudget(Callback):
    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        if module.budget and module.has_stepped:
            steps = module.budget.steps(trainer.global_step, module.metrics.read().flops)
            set_max_steps(trainer, steps)


class RouterWatch(Callback):
    def __init__(self, scheduled_steps: int = 0) -> None:
        self.first_step = scheduled_steps + _FIRST_JUDGED_STEP
        self.said: set[tuple[str, str]] = set()

    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        step = trainer.global_step
        # A calibrated threshold keeps to its size, though a few steps' text may not.
        if not module.writes_row or module.is_calibrated or step < self.first_step:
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


class PatcherUnchanged(Callback):
    """It must come after the user's callbacks."""

    def __init__(self, patched: PatchedData) -> None:
        self.patched, self.rows = patched, patched.mixture.first_rows(range(min(patched.sample_rows, 4)))
        self.patchers = (patched.on_device, patched.on_host)
        self.state, self.behaviour = [*map(_state, self.patchers)], self._behaviour()

    @torch.no_grad()
    def _behaviour(self) -> list[object]:
        devices = (self.patched.device, torch.device("cpu"))
        # With the loader's copy unused, its entropy model need not run on the host.
        used = zip(self.patchers[: 1 + bool(self.patched.for_loader)], devices, strict=False)
        with torch.autocast(self.patched.device.type, enabled=False):
            return [(each.config, each(self.rows.to(device)).tolist()) for each, device in used]

    def check(self, trainer: Trainer, module: Module, *_: Any) -> None:
        # Cutting is dear, and is tried only if something has changed. That may be a mere cache of the patcher's.
        state = [*map(_state, self.patchers)]
        is_same = module.lm.patcher is self.patchers[0] and (
            state == self.state or self._behaviour() == self.behaviour
        )
        require(
            is_same and module.data and module.data.patcher is self.patched.for_loader,
            f"A callback has changed the patcher at step {trainer.global_step}, and a run has one patcher throughout.\n"
            "To go on with another, start a run with init_from and recalibrate=true.",
        )
        self.state = state

    on_train_batch_start = on_train_batch_end = on_validation_start = on_validation_end = on_train_end = check  # type: ignore[assignment]


def _state(patcher: Patcher) -> list[object]:
    def of(value: object) -> object:
        if isinstance(value, Tensor):
            return id(value), value._version
        return (
            value
            if isinstance(value, int | float | str)
            else (id(value), isinstance(value, list) and repr(value))
        )

    tensors = (*patcher.parameters(), *patcher.buffers())
    return [*map(of, (*tensors, *patcher.children(), *vars(patcher).values())), repr(patcher.config)]
