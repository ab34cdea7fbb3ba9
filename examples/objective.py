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
        self.teacher, self.patcher = lm.model.requires_grad_(False), lm.patcher

    def forward(self, output: blt.Output, batch: blt.Batch) -> dict[str, blt.Term]:
        with torch.no_grad():
            plain = replace(batch, patches=None, entropies=None)  # The teacher cuts its own patches.
            taught = self.teacher.run(self.patcher.patch(plain) if self.patcher else plain).logits
        losses = F.cross_entropy(output.logits.float(), taught.float().softmax(1), reduction="none")
        term = blt.Term((losses * batch.scored).sum(), weight=self.weight)
        return super().forward(output, batch) | {"teacher": term}
