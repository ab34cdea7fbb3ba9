"""A transformer over bytes: the entropy model with a window, and a baseline without."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor, nn

from blt.batch import VOCAB_SIZE, Batch, Segments
from blt.models.base import Model, ModelConfig
from blt.models.cache import Cache
from blt.nn.cache import Array, CacheSize, StepPositions
from blt.nn.config import Activations, TransformerConfig
from blt.nn.hash_embedding import NO_NGRAMS, HashEmbedding, NgramConfig
from blt.nn.layers import Embedding, RMSNorm, TiedHead, embedding, linear
from blt.nn.mixers.base import MixContext
from blt.nn.transformer import StackCache, Transformer, stack_activations, stack_flops


@dataclass(frozen=True, kw_only=True)
class ByteLMConfig(ModelConfig, TransformerConfig):
    kind: str = "byte_lm"
    tie_embeddings: bool = False  # The head uses the embedding's weights.
    ngrams: NgramConfig = NO_NGRAMS

    builds_on_meta = is_causal = is_static = True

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
    can_share_prefixes = True
    layers_in_steps = ("embedding", "transformer", "norm", "head")
    runs_on_numpy = True

    def __init__(self, config: ByteLMConfig) -> None:
        super().__init__(config)
        self.embedding: Embedding | HashEmbedding = (
            HashEmbedding(config.ngrams, config.ids, config.width)
            if config.ngrams.are_used
            else embedding(config.ids, config.width)
        )
        self.transformer = Transformer(config)
        self.norm = RMSNorm(config.width, config.norm_eps)
        table = self.embedding.ids if isinstance(self.embedding, HashEmbedding) else self.embedding
        self.head = TiedHead(table) if config.tie_embeddings else linear(config.width, config.ids)

    def forward(self, batch: Batch) -> Tensor:
        return self.logits_of(self.embed(batch), batch.segments)

    def embed(self, batch: Batch) -> Tensor:
        return (
            self.embedding.of(batch)
            if isinstance(self.embedding, HashEmbedding)
            else self.embedding(batch.inputs)
        )

    def logits_of(self, embedded: Tensor, context: MixContext) -> Tensor:
        return self.head(self.norm(self.transformer(embedded, context)))

    def state_layers(self) -> dict[str, nn.Module]:
        return {"bytes": self.norm}

    def runs_per_byte(self, name: str, patch_size: float) -> float:
        return 1 / patch_size

    def new_cache(self, capacity: CacheSize) -> "ByteLMCache":
        return ByteLMCache(self, capacity)


class ByteLMCache(Cache):
    gives_entropies = True

    def __init__(self, model: ByteLM, capacity: CacheSize) -> None:
        super().__init__(capacity, model.config.ngrams.ids_for_a_step(capacity.entries))
        self.model, self.twin = model, capacity.arrays.twin(model)
        self.stack = StackCache(model.transformer, capacity)

    def prefill(self, rows: Sequence[Sequence[int]], batch: Batch) -> None:
        # Without the head, whose logits would be the largest tensor by far with a vocabulary of tokens.
        super().prefill(rows, batch)
        self.model.transformer(self.model.embed(batch), self.stack.prefilling(rows, batch.segments))

    def prefill_logits(self, rows: Sequence[Sequence[int]], batch: Batch, contexts: Segments) -> Tensor:
        super().prefill(rows, batch)
        embedded = self.model.embed(replace(batch, segments=contexts))
        return self.model.logits_of(embedded, self.stack.prefilling(rows, contexts, batch.segments.lengths))

    def embedded(self, at: StepPositions) -> Array:
        if self.model.config.ngrams.are_used:
            ids = self.recent_ids(at.rows, at.entries) * (self._ages <= at.positions[:, None])
        else:
            ids = self.ids[at.rows, at.entries]
        return self.twin.embedding(ids)

    def predict(self, at: StepPositions) -> Array:
        return self.twin.logits_of(self.embedded(at), self.stack.at(at))
