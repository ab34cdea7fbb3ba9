"""A progress bar that counts optimizer steps, also across a resume. A log file gets a line now and then."""

import logging
import time
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from blt.distributed import ranks
from blt.training.module import Module

log = logging.getLogger(__name__)

_SHOWN = {"bpb": ".2f", "valid_bpb": ".2f", "patch_size": ".2f", "bytes_per_second": ",.0f"}
_SECONDS_A_LINE = 30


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
