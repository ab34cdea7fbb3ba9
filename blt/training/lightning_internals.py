"""All that touches Lightning's private parts or replaces its methods. That is why pyproject.toml bounds its version."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger, WandbLogger
from lightning.pytorch.strategies import DDPStrategy
from torch.nn.parallel import DistributedDataParallel

from blt.config.plugins import arose_in_users_code
from blt.distributed import fsdp
from blt.distributed.hash_tables import exchanges
from blt.errors import first_line
from blt.inference.language_model import LanguageModel
from blt.inference.sharded import in_lockstep

log = logging.getLogger(__name__)

_HOOKS = [name for name in vars(Callback) if name.startswith("on_") and name != "on_exception"]


class UntimedDDP(DDPStrategy):
    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        wrapped = super()._setup_model(model)
        # For a log that nothing reads, DDP would time every hundredth pass, and wait for the GPU to do so.
        wrapped._set_ddp_runtime_logging_sample_rate(2**31 - 1)
        return wrapped


def set_step(trainer: Trainer, step: int) -> None:
    """Lightning's own restoring needs a checkpoint of its format, which cannot change its number of ranks."""
    loop = trainer.fit_loop.epoch_loop
    loop._batches_that_stepped = step
    steps, batches = (
        loop.automatic_optimization.optim_progress.optimizer.step.total,
        loop.batch_progress.total,
    )
    steps.ready = steps.completed = step
    batches.ready = batches.completed = step * trainer.accumulate_grad_batches


def set_max_steps(trainer: Trainer, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def leave_signals_alone(trainer: Trainer) -> None:
    # Lightning's own handler would exit with status 0 and save nothing, or upset the ranks' collectives.
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    # Before each pass it would also broadcast that handler's flag, and wait for the GPU to read it.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


class WandbRun(WandbLogger):
    def finalize(self, status: str) -> None:
        """Lightning leaves the run open, and the next job of a sweep would land in it."""
        super().finalize(status)
        if self._experiment is not None:
            self._experiment.finish(exit_code=int(status != "success"))


@contextmanager
def failures_survived(loggers: Sequence[Logger]) -> Iterator[None]:
    """A lost connection or a killed helper process must not cost a run its next checkpoint."""
    methods = [
        (logger, name)
        for logger in loggers
        for name in ("log_metrics", "log_hyperparams", "save", "finalize")
    ]
    for logger, name in methods:
        setattr(logger, name, survived(logger)(getattr(logger, name)))
    try:
        yield
    finally:
        for logger, name in methods:
            delattr(logger, name)


@contextmanager
def survived(logger: Logger) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not vars(logger).get("has_failed"):
            vars(logger)["has_failed"] = True
            log.warning(
                f"Warning: {type(logger).__name__} failed, and training goes on: {first_line(error)}",
                exc_info=arose_in_users_code(error),
            )


@contextmanager
def tables_served(callbacks: Sequence[Callback], lm: LanguageModel) -> Iterator[None]:
    """No rank leaves a hook of these callbacks while another may still ask it for rows."""
    with ExitStack() as scope:
        for callback in callbacks if exchanges(lm.model) and not fsdp.is_sharded(lm.model) else ():
            for name in _HOOKS:
                # Lightning's own callbacks never run the model.
                if not getattr(type(callback), name).__module__.startswith("lightning."):
                    setattr(callback, name, _in_lockstep(getattr(callback, name), lm))
                    scope.callback(delattr, callback, name)
        yield


def _in_lockstep(hook: Callable[..., None], lm: LanguageModel) -> Callable[..., None]:
    @wraps(hook)
    def wrapped(*arguments: Any, **options: Any) -> None:
        with in_lockstep(lm):
            hook(*arguments, **options)

    return wrapped
