"""A transformer over bytes: the entropy model with a window, and a baseline without."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from blt.batch import VOCAB_SIZE, Batch
from blt.models.base import Model, ModelConfig
from blt.nn.cache import StackCache
from blt.nn.config import TransformerConfig
from blt.nn.costs import Activations
from blt.nn.layers import RMSNorm, embedding, linear
from blt.nn.mixers.base import Span
from blt.nn.single_step import NormedLinear, StackStep, numpy_can_step
from blt.nn.transformer import Transformer, stack_activations, stack_flops


@dataclass(frozen=True, kw_only=True)
class ByteLMConfig(ModelConfig, TransformerConfig):
    kind: str = "byte_lm"

    def __post_init__(self) -> None:
        ModelConfig.__post_init__(self)
        TransformerConfig.__post_init__(self)

    def build(self) -> "ByteLM":
        return ByteLM(self)

    def flops_per_byte(self, patch_size: float = 1.0) -> float:
        return stack_flops(self, self.context) + 2 * self.width * VOCAB_SIZE

    def activation_bytes(self, patch_size: float, kept: Activations) -> float:
        return kept.of_logits(VOCAB_SIZE) + stack_activations(self, kept)


class ByteLM(Model):
    config: ByteLMConfig

    def __init__(self, config: ByteLMConfig) -> None:
        super().__init__(config)
        self.embedding = embedding(config.ids, config.width)
        self.transformer = Transformer(config)
        self.norm = RMSNorm(config.width, config.norm_eps)
        self.head = linear(config.width, config.ids)

    def forward(self, batch: Batch) -> Tensor:
        return self.logits(batch.inputs, batch.segments)

    def logits(self, ids: Tensor, span: Span) -> Tensor:
        return self.head(self.norm(self.transformer(self.embedding(ids), span)))

    def state_layers(self) -> dict[str, nn.Module]:
        return {"bytes": self.norm}

    def new_cache(self, rows: int, capacity: int, slack: int = 0) -> "ByteLMCache":
        return ByteLMCache(self, StackCache(self.transformer, rows, capacity, slack))


class ByteLMCache:
    def __init__(self, model: ByteLM, kv: StackCache) -> None:
        self.model, self.kv = model, kv
        self._step = StackStep(kv) if numpy_can_step(model, kv) else None
        if self._step:
            self._embedding = model.embedding.weight.detach().numpy()
            self._head = NormedLinear(model.norm, model.head)

    def fill(self, row: int, batch: Batch) -> Tensor:
        return self.model.logits(batch.inputs, self.kv.fill(row, batch.segments))

    def extend(
        self,
        rows: Sequence[int],
        ids: list[list[int]],
        ends: list[list[bool]] | None = None,
        positions: list[list[int]] | None = None,
    ) -> Tensor:
        if self._step and len(rows) == len(ids[0]) == 1:
            states = self._step(self._embedding[ids[0][0]], rows[0], positions[0][0] if positions else None)
            return torch.from_numpy(self._head(states[-1])[None])
        span = self.kv.extend(rows, len(ids[0]), positions)
        return self.model.logits(torch.tensor(ids, device=self.model.device).flatten(), span)

    def rewind(self, row: int, count: int) -> None:
        self.kv.rewind(row, count)
