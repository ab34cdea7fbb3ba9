"""What is logged and when: the steps that get a line, speed, epochs and the progress bar."""

import logging
import time
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from blt.distributed import ranks
from blt.training.callbacks.checkpointing import StopOnSignal
from blt.training.config import RunConfig
from blt.training.data_module import DataModule
from blt.training.metrics import Totals, matmul_rate
from blt.training.module import Module

log = logging.getLogger(__name__)

_SHOWN = {
    "bpb": ".2f",
    "valid_bpb": ".2f",
    "valid_accuracy": ".3f",
    "patch_size": ".2f",
    "bytes_per_second": ",.0f",
}
_SECONDS_A_LINE = 30


class LogSchedule(Callback):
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


def passes(data: DataModule, steps: int) -> dict[str, float]:
    counts = data.mixture.passes(data.config.rows_in(steps))
    names = [f"passes/{name}" for name in data.corpora] if len(counts) > 1 else ["passes"]
    return dict(zip(names, counts, strict=True))


class Epochs(Callback):
    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        if module.writes_row and module.data:
            module.log_exactly(passes(module.data, trainer.global_step))


class Throughput(Callback):
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.started: tuple[float, Totals] | None = None

    def on_train_start(self, trainer: Trainer, module: Module) -> None:  # type: ignore[override]
        self.peak_rate = matmul_rate(module.device, self.dtype) * trainer.world_size

    def on_train_batch_start(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        self.started = self.started or (time.perf_counter(), replace(module.metrics.totals))

    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        if not (module.writes_row and self.started):
            return
        totals, (clock, before), self.started = module.metrics.read(), self.started, None
        seconds = time.perf_counter() - clock
        totals.seconds += seconds
        metrics = {"bytes_per_second": (totals.positions - before.positions) / seconds}
        if module.metrics.flops_per_byte:
            rate = (totals.flops - before.flops) / seconds
            metrics |= {"flops_per_second": rate, "utilisation": rate / self.peak_rate}
        module.log_exactly(metrics)


class StepBar(ProgressBar):
    def __init__(self, label: str) -> None:
        super().__init__()
        self.label, self.is_hidden = label, False
        self.bar: tqdm[Any] | None = None
        self.last_line = time.monotonic()

    def disable(self) -> None:
        self.is_hidden = True

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self.bar = tqdm(
            None,
            self.label,
            trainer.max_steps,
            initial=trainer.global_step,
            disable=self.is_hidden or not ranks.draws_bars(),
            mininterval=1,
        )

    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        if self.bar is None or not module.has_stepped:
            return
        if module.writes_row:
            metrics = trainer.callback_metrics
            shown = {
                key: format(float(metrics[key]), style) for key, style in _SHOWN.items() if key in metrics
            }
            added = {key: value for key, value in trainer.progress_bar_metrics.items() if key not in shown}
            self.bar.set_postfix(shown | added, refresh=False)
            if (
                self.bar.disable
                and not self.is_hidden
                and time.monotonic() > self.last_line + _SECONDS_A_LINE
            ):
                self.last_line, figures = time.monotonic(), ", ".join(map(" ".join, shown.items()))
                log.info(f"{self.label}: step {trainer.global_step:,} of {trainer.max_steps:,}, {figures}")
        self.bar.total = trainer.max_steps
        self.bar.update()

    def on_train_end(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
