"""A progress bar that counts optimizer steps, also across a resume."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from tqdm import tqdm

from blt.training.module import Module

_SHOWN = {"bpb": ".2f", "valid_bpb": ".2f", "patch_size": ".2f", "bytes_per_second": ",.0f"}


class StepBar(ProgressBar):
    def __init__(self, label: str) -> None:
        super().__init__()
        self.label, self.is_hidden = label, False
        self.bar: tqdm[Any] | None = None

    def disable(self) -> None:
        self.is_hidden = True

    def on_train_start(self, trainer: Trainer, *_: Any) -> None:
        self.bar = tqdm(
            None,
            self.label,
            trainer.max_steps,
            initial=trainer.global_step,
            disable=self.is_hidden,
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
        self.bar.total = trainer.max_steps
        self.bar.update()

    def on_train_end(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()

    def on_exception(self, *_: Any) -> None:
        self.on_train_end()
