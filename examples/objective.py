"""Distillation: beside the next byte, the model learns a trained teacher's whole distribution.

python train.py experiment=smoke --config-dir examples/configs objective=distillation objective.teacher=RUN
"""

from dataclasses import replace

import torch
import torch.nn.functional as F

import blt


class Distillation(blt.Objective):
    def __init__(self, teacher: str, weight: float) -> None:
        super().__init__()
        lm, self.weight = blt.load(teacher), weight
        if lm.patcher and lm.patcher.token_vocabulary():
            raise blt.BLTError(
                f"The teacher {teacher} predicts tokens. Distillation needs one that predicts bytes."
            )
        self.teacher, self.patcher = lm.model.requires_grad_(False), lm.patcher

    def forward(self, output: blt.Output, batch: blt.Batch) -> dict[str, blt.Term]:
        with torch.no_grad():
            plain = replace(batch, entropies=None)  # The teacher has an entropy model of its own.
            taught = self.teacher.run(self.patcher.patch(plain) if self.patcher else plain).logits
        if taught.shape != output.logits.shape:
            raise blt.BLTError(
                "The model predicts tokens, and its teacher bytes. Train a model that predicts bytes."
            )
        losses = F.cross_entropy(output.logits.float(), taught.float().softmax(1), reduction="none")
        term = blt.Term((losses * batch.scored).sum(), weight=self.weight)
        return super().forward(output, batch) | {"teacher": term}
