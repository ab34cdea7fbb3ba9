"""Entropy patches in one stage (arXiv:2605.09630): a head on the encoder guesses the next byte, and its entropy cuts."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import VOCAB_SIZE, Batch
from blt.models.blt.self_patching import SelfPatchingBLT, SelfPatchingConfig
from blt.models.output import Output, Term
from blt.nn.kernels.fused import entropy_of
from blt.nn.layers import linear


@dataclass(frozen=True, kw_only=True)
class EntropyHeadConfig(SelfPatchingConfig):
    kind: str = "entropy_head_blt"

    builds_on_meta = is_causal = True

    def build(self) -> "EntropyHeadBLT":
        return EntropyHeadBLT(self)


class EntropyHeadBLT(SelfPatchingBLT):
    """The head is narrow, since a rough entropy will do and it runs on every byte. It has no gradient to the encoder."""

    def __init__(self, config: EntropyHeadConfig) -> None:
        super().__init__(config)
        width, rank = config.encoder.width, max(config.encoder.width // 4, 16)
        self.entropy_projection = linear(width, rank)
        self.entropy_head = linear(rank, VOCAB_SIZE)

    def _normed(self, states: Tensor) -> Tensor:
        return F.rms_norm(states.detach().float(), states.shape[-1:], eps=self.config.encoder.norm_eps)

    @torch.no_grad()
    def patch_scores(self, states: Tensor) -> Tensor:
        # In bf16, many entropies would tie with the threshold.
        with torch.autocast(states.device.type, enabled=False):
            narrow = F.linear(self._normed(states), self.entropy_projection.weight.float())
            return entropy_of(F.linear(narrow, self.entropy_head.weight.float()))

    def cutting_entropies(self, batch: Batch) -> Tensor:
        return self.patch_scores(self.encoder.byte_states(self.encoder.embed(batch), batch.segments)[-1])

    def extra_terms(self, output: Output, batch: Batch) -> dict[str, Term]:
        logits = self.entropy_head(self.entropy_projection(self._normed(output.states["encoder"])))
        losses = F.cross_entropy(logits.float(), batch.targets, reduction="none")
        return {"entropy_head": Term((losses * batch.scored).sum())}
