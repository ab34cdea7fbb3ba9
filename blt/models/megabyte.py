"""MEGABYTE (Yu et al., 2023): fixed patches of concatenated embeddings, and a local model inside each."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import Tensor, nn

from blt.batch import VOCAB_SIZE, Batch, Segments
from blt.compiling import between_graphs
from blt.errors import require, require_positive
from blt.models.base import Model, ModelConfig
from blt.models.cache import Cache, PatchBytes, weights_in
from blt.nn.cache import Array, CacheSize, PrefillRows, StepPositions
from blt.nn.config import Activations, TransformerConfig
from blt.nn.kernels.by_patch import sum_by_patch
from blt.nn.layers import RMSNorm, embedding, linear
from blt.nn.mixers.base import MixContext
from blt.nn.transformer import StackCache, Transformer, stack_activations, stack_flops


@dataclass(frozen=True, kw_only=True)
class MegabyteConfig(ModelConfig):
    kind: str = "megabyte"
    patch_size: int
    latent: TransformerConfig
    decoder: TransformerConfig

    needs_patches: ClassVar[bool] = True
    builds_on_meta = is_causal = is_static = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "patch_size")
        require(
            self.latent.width % self.patch_size == 0,
            f"patch_size ({self.patch_size}) must divide latent.width ({self.latent.width})",
        )

    @property
    def slot_width(self) -> int:
        """A byte's share of its patch's state."""
        return self.latent.width // self.patch_size

    def build(self) -> "Megabyte":
        return Megabyte(self)

    def flops_per_byte(self, patch_size: float) -> float:
        per_patch = stack_flops(self.latent, self.context / patch_size)
        per_patch += 2 * self.latent.width * self.decoder.width
        per_byte = stack_flops(self.decoder, self.patch_size) + 2 * self.decoder.width * VOCAB_SIZE
        return per_byte + per_patch / patch_size

    def activation_bytes(self, patch_size: float, kept: Activations) -> float:
        per_patch = stack_activations(self.latent, kept)
        return (
            kept.of_logits(VOCAB_SIZE) + stack_activations(self.decoder, kept) + per_patch / self.patch_size
        )

    def required_patcher(self) -> dict[str, Any]:
        return {"kind": "strided", "patch_size": self.patch_size}


class Megabyte(Model):
    config: MegabyteConfig
    layers_in_steps = ("patch_embedding", "latent", "projection", "embedding", "decoder", "norm", "head")

    def __init__(self, config: MegabyteConfig) -> None:
        super().__init__(config)
        self.patch_embedding = embedding(VOCAB_SIZE, config.slot_width)
        self.latent = Transformer(config.latent)
        self.projection = linear(config.slot_width, config.decoder.width)
        self.embedding = embedding(VOCAB_SIZE, config.decoder.width)
        self.decoder = Transformer(replace(config.decoder, window=config.patch_size))
        self.norm = RMSNorm(config.decoder.width, config.decoder.norm_eps)
        self.head = linear(config.decoder.width, VOCAB_SIZE)

    def forward(self, batch: Batch) -> Tensor:
        hints = self.hints(self.embed_patches(batch), batch.layout.segments)
        return self.decode(batch, hints, self.local_segments(batch))

    def embed_patches(self, batch: Batch) -> Tensor:
        """[slots, width]. A segment's first patch has one position, which takes the last place."""
        size, layout = self.config.patch_size, batch.layout
        places = layout.own * size + (batch.segments.positions - 1) % size
        return sum_by_patch(self.patch_embedding(batch.inputs), places, layout.slots * size).view(
            layout.slots, -1
        )

    def hints(self, patches: Tensor, context: MixContext) -> Tensor:
        """[patches, patch_size, local width]: what the local model is told for each of the next bytes."""
        return self.projection(self.latent(patches, context).unflatten(1, (self.config.patch_size, -1)))

    @between_graphs
    def local_segments(self, batch: Batch) -> Segments:
        size = self.config.patch_size
        lengths = [min(size, n - start) for n in batch.segments.lengths for start in range(0, n, size)]
        return Segments.of(lengths, batch.inputs.device)

    def decode(self, batch: Batch, hints: Tensor, context: MixContext) -> Tensor:
        size = self.config.patch_size
        places = batch.layout.read * size + batch.segments.positions % size
        return self.logits(batch.inputs, hints.flatten(0, 1).index_select(0, places), context)

    def logits(self, ids: Tensor, hints: Tensor, context: MixContext) -> Tensor:
        return self.head(self.norm(self.decoder(self.embedding(ids) + hints, context)))

    def state_layers(self) -> dict[str, nn.Module]:
        return {"bytes": self.norm, "patches": self.latent}

    def runs_per_byte(self, name: str, patch_size: float) -> float:
        return 1 / patch_size if name.startswith("latent") else 1

    def new_cache(self, capacity: CacheSize) -> "MegabyteCache":
        return MegabyteCache(self, capacity)


class MegabyteCache(Cache):
    def __init__(self, model: Megabyte, capacity: CacheSize) -> None:
        self.size = model.config.patch_size
        super().__init__(capacity, ids_seen=self.size)
        self.patch_cost = weights_in(model.latent) / weights_in(model.decoder, model.head)
        self.model = capacity.arrays.twin(model)
        self.latent = StackCache(model.latent, replace(capacity, entries=capacity.patches))
        self.decoder = StackCache(model.decoder, capacity)
        self.hints = model.norm.weight.new_zeros(
            capacity.rows, capacity.rollback + 2, self.size, model.config.decoder.width
        )

    def prefill(self, rows: Sequence[Sequence[int]], batch: Batch) -> None:
        super().prefill(rows, batch)
        model, patches = self.model, batch.layout.segments
        hints = model.hints(model.embed_patches(batch), self.latent.prefilling(rows, patches))
        PrefillRows(rows, patches.lengths).store(self.hints, hints)
        model.decode(
            batch, hints, self.decoder.prefilling(rows, model.local_segments(batch), batch.segments.lengths)
        )

    def close(self, at: StepPositions, patch_bytes: PatchBytes) -> None:
        patches = self.model.patch_embedding(self.recent_ids(at.rows, at.entries * self.size)).flatten(1)
        self.hints[at.rows, at.entries % self.hints.shape[1]] = self.model.hints(patches, self.latent.at(at))

    def predict(self, at: StepPositions) -> Array:
        within = at._replace(positions=at.entries % self.size, least=0)
        hints = self.hints[at.rows, at.patches % self.hints.shape[1], within.positions]
        return self.model.logits(self.ids[at.rows, at.entries], hints, self.decoder.at(within))
