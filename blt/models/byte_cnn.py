"""An entropy model that sees two bytes, and so fits in a lookup table (the paper's Figure 3)."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from blt.batch import VOCAB_SIZE, Batch
from blt.errors import require_at_most, require_positive
from blt.models.base import Model, ModelConfig
from blt.models.cache import Cache
from blt.nn.cache import Array, CacheSize, StepPositions
from blt.nn.config import DEEPEST, WIDEST, Activations
from blt.nn.layers import RMSNorm, embedding, linear


@dataclass(frozen=True, kw_only=True)
class ByteCNNConfig(ModelConfig):
    kind: str = "byte_cnn"
    layers: int
    width: int

    builds_on_meta = is_causal = is_static = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "layers", "width")
        require_at_most(self, layers=DEEPEST, width=WIDEST)

    def build(self) -> "ByteCNN":
        return ByteCNN(self)

    def flops_per_byte(self, patch_size: float = 1.0) -> float:
        return 2 * self.width * ((self.layers + 1) * self.width + VOCAB_SIZE)

    def activation_bytes(self, patch_size: float, kept: Activations) -> float:
        return kept.of_logits(VOCAB_SIZE) + 3 * kept.value_bytes * self.layers * self.width


class ByteCNN(Model):
    """One convolution of width 2, then residual ones of width 1."""

    config: ByteCNNConfig
    layers_in_steps = ("embedding", "convolution", "pointwise", "norm", "head")

    def __init__(self, config: ByteCNNConfig) -> None:
        super().__init__(config)
        self.embedding = embedding(VOCAB_SIZE, config.width)
        self.convolution = linear(2 * config.width, config.width)
        self.pointwise = nn.ModuleList(linear(config.width, config.width) for _ in range(config.layers - 1))
        self.norm = RMSNorm(config.width, eps=1e-5)
        self.head = linear(config.width, VOCAB_SIZE)

    def forward(self, batch: Batch) -> Tensor:
        return self.logits(batch.segments.recent(batch.inputs, 2))

    def logits(self, pairs: Tensor) -> Tensor:
        """[n, 2] previous and current ids to [n, vocab]."""
        x = F.gelu(self.convolution(self.embedding(pairs).flatten(1) * self.config.width**0.5))
        for layer in self.pointwise:
            x = x + F.gelu(layer(x))
        return self.head(self.norm(x))

    def state_layers(self) -> dict[str, nn.Module]:
        return {"bytes": self.norm}

    def new_cache(self, capacity: CacheSize) -> "ByteCNNCache":
        return ByteCNNCache(self, capacity)


class ByteCNNCache(Cache):
    def __init__(self, model: ByteCNN, capacity: CacheSize) -> None:
        super().__init__(capacity, ids_seen=2)
        self.model = capacity.arrays.twin(model)

    def predict(self, at: StepPositions) -> Array:
        return self.model.logits(self.recent_ids(at.rows, at.entries))
