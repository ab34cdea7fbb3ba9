"""A Lightning callback that logs how many documents training has read to their end.

python train.py experiment=smoke +callbacks.documents._target_=examples.callback.CountDocuments
"""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

import blt


class CountDocuments(Callback):
    def __init__(self) -> None:
        self.documents = 0

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: Any, batch: blt.Batch, batch_idx: int
    ) -> None:
        ends = (batch.scored & (batch.targets == 2)).sum()  # EOS
        # Every rank runs the callback, on its own share of the batch.
        self.documents += int(trainer.strategy.reduce(ends, reduce_op="sum"))
        module.log("documents", float(self.documents))

    # With these two, the count is in every checkpoint and carries on after a resume.
    def state_dict(self) -> dict[str, Any]:
        return {"documents": self.documents}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.documents = state_dict["documents"]
