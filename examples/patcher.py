"""A patcher that learns from the data: a patch ends with any of the rarest bytes.

python train.py experiment=smoke --config-dir examples/configs patcher=rare_bytes
"""

import torch
from torch import Tensor

import blt


class RareBytes(blt.Patcher):
    forgets_finished_patches = True
    is_rare: Tensor

    def __init__(self, patch_size: float) -> None:
        super().__init__()
        self.patch_size = patch_size
        self.register_buffer("is_rare", torch.zeros(260, dtype=torch.bool))

    def fit(self, sample: blt.Batch) -> None:
        counts, ids = sample.inputs.bincount(minlength=260).sort(stable=True)
        self.is_rare[ids] = counts.cumsum(0) <= len(sample) / self.patch_size

    def cut(self, batch: blt.Batch) -> Tensor:
        return self.is_rare[batch.inputs]
