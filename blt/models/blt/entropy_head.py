"""Entropy patches in one stage (arXiv:2605.09630): a head on the encoder guesses the next byte, and its entropy cuts."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import VOCAB_SIZE, Batch
from blt.models.blt.self_patching import SelfPatchingBLT, SelfPatchingConfig
from blt.models.output import Output, Term
from blt.nn.layers import RMSNorm, linear


@dataclass(frozen=True, kw_only=True)
class EntropyHeadConfig(SelfPatchingConfig):
    kind: str = "entropy_head_blt"

    builds_on_meta = is_causal = True

    def build(self) -> "EntropyHeadBLT":
        return EntropyHeadBLT(self)


class EntropyHeadBLT(SelfPatchingBLT):
    """The head runs twice, for the cuts and for its loss. It has no gradient to the encoder, so that costs as any layer."""

    def __init__(self, config: EntropyHeadConfig) -> None:
        super().__init__(config)
        self.entropy_norm = RMSNorm(config.encoder.width, config.encoder.norm_eps)
        self.entropy_head = linear(config.encoder.width, VOCAB_SIZE)

    @torch.no_grad()
    def patch_scores(self, states: Tensor) -> Tensor:
        # In bf16, many entropies would tie with the threshold.
        with torch.autocast(states.device.type, enabled=False):
            logits = F.linear(self.entropy_norm(states.float()), self.entropy_head.weight.float())
        log_probs = logits.log_softmax(1)
        return -(log_probs.exp() * log_probs).sum(1)

    def extra_terms(self, output: Output, batch: Batch) -> dict[str, Term]:
        logits = self.entropy_head(self.entropy_norm(output.states["encoder"].detach().float()))
        losses = F.cross_entropy(logits.float(), batch.targets, reduction="none")
        return {"entropy_head": Term((losses * batch.scored).sum())}
