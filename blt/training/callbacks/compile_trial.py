"""On a CPU, compiling often makes a step no faster. So a run's first steps take turns, and the faster way stays."""

import logging
import time
from statistics import median
from typing import Any

from lightning.pytorch import Callback, Trainer

from blt.distributed import ranks
from blt.training.auto_settings import compiler_works
from blt.training.model import COMPILED_METHODS
from blt.training.module import Module

log = logging.getLogger(__name__)

_SECONDS_TO_COMPILE, _MOST_SAVED = 60, 0.25  # The second is a share of a step.
_LEAST_GAIN = 1.03
# Whether each step is compiled. Those before the turns warm up, and tell whether the run is long enough.
_PLAIN, _COMPILING, _TURNS = [False] * 4, [True] * 2, [False, True] * 6
_PLAN = _PLAIN + _COMPILING + _TURNS


class CompileTrial(Callback):
    def __init__(self, module: Module) -> None:
        self.methods = {name: vars(module.model)[name] for name in COMPILED_METHODS}
        self.adamw = module.optimizer.compiled_adamw
        self.compiles: bool | None = None
        self.seconds, self.started = [0.0], 0.0  # Of each step, with the one under way.

    def state_dict(self) -> dict[str, Any]:
        return {"compiles": self.compiles, "seconds": self.seconds.copy()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.compiles, self.seconds = state["compiles"], state["seconds"]
        if self.compiles is not None:
            log.info(f"As before, this run goes on {'compiled' if self.compiles else 'without compiling'}.")

    def on_train_batch_start(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        compiles = _PLAN[len(self.seconds) - 1] if self.compiles is None else self.compiles
        for name in self.methods:
            vars(module.model).pop(name, None)
        vars(module.model).update(self.methods if compiles else {})
        module.optimizer.compiled_adamw, self.started = self.adamw if compiles else None, time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        if self.compiles is not None:
            return
        self.seconds[-1] += time.perf_counter() - self.started
        if not module.has_stepped:
            return
        if len(self.seconds) == len(_PLAIN):
            left = max(ranks.gathered(min(self.seconds))) * (trainer.max_steps - trainer.global_step)
            if left * _MOST_SAVED < _SECONDS_TO_COMPILE:
                self._decide(False, f"It has about {left:.0f} seconds left, too few to repay the compiler")
            elif not all(ranks.gathered(compiler_works(module.device))):
                self._decide(False, "It has no working compiler")
        elif len(self.seconds) == len(_PLAN):
            turns = self.seconds[-len(_TURNS) :]
            gain = min(ranks.gathered(median(turns[::2]) / median(turns[1::2])))
            self._decide(gain >= _LEAST_GAIN, f"A compiled step is {gain:.2f} times as fast")
        self.seconds.append(0.0)

    def _decide(self, compiles: bool, reason: str) -> None:
        self.compiles = compiles
        log.info(f"This run goes on {'compiled' if compiles else 'without compiling'}. {reason}.")
