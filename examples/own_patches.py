"""A pretrained BLT that drops its entropy model, and ends a patch wherever a head on its own encoder is unsure.

python train.py experiment=smoke init_from=RUN +model._target_=examples.own_patches.OwnPatchesConfig
"""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

import blt


@dataclass(frozen=True, kw_only=True)
class OwnPatchesConfig(blt.SelfPatchingConfig):
    def build(self) -> "OwnPatchesBLT":
        return OwnPatchesBLT(self)


class OwnPatchesBLT(blt.SelfPatchingBLT):
    def __init__(self, config: OwnPatchesConfig) -> None:
        super().__init__(config)
        width = config.encoder.width
        self.next_byte = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 260))

    def patch_scores(self, states: Tensor) -> Tensor:
        """The entropy of the head's guess. Training keeps the threshold where patches have `model.patch_size`."""
        log_probs: Tensor = self.next_byte(states).float().log_softmax(1)
        return -(log_probs.exp() * log_probs).sum(1)

    def extra_terms(self, output: blt.Output, batch: blt.Batch) -> dict[str, blt.Term]:
        logits = self.next_byte(output.states["encoder"])
        losses = F.cross_entropy(logits.float(), batch.targets, reduction="none")
        return {"encoder_head": blt.Term((losses * batch.scored).sum(), weight=0.3)}
