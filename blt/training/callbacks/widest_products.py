"""Gives a Trainer of the user's own the matrix products of `blt train`, and so the same weights."""

from contextlib import ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from blt.training.cpu_tuning import widest_products


class WidestProducts(Callback):
    def __init__(self) -> None:
        self._scope = ExitStack()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._scope.enter_context(widest_products(pl_module.device))

    def on_train_end(self, *_: Any) -> None:
        self._scope.close()

    def on_exception(self, *_: Any) -> None:
        self._scope.close()
