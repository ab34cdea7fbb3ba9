"""The Byte Latent Transformer."""

import torch
from torch import Tensor, nn

from blt.batch import VOCAB_SIZE, Batch, PatchLayout
from blt.models.base import Model, ModelCache
from blt.models.blt_cache import BLTCache
from blt.models.blt_config import BLTConfig
from blt.nn.cross_attention import (
    BytesReadPatches,
    CrossAttention,
    PatchesReadBytes,
    max_by_patch,
    mean_by_patch,
)
from blt.nn.hash_embedding import HashEmbedding
from blt.nn.layers import Embedding, Linear, RMSNorm, TensorModule
from blt.nn.transformer import Span, Transformer


class BLT(Model):
    config: BLTConfig

    def __init__(self, config: BLTConfig) -> None:
        super().__init__()
        self.config = config
        self.encoder = LocalEncoder(config)
        self.latent = LatentTransformer(config)
        self.decoder = LocalDecoder(config)

    def forward(self, batch: Batch) -> Tensor:
        """Next-byte logits, one row per position."""
        byte_states, patch_states = self.encoder(batch)
        patch_states = self.latent(patch_states, batch.layout)
        return self.decoder(byte_states, patch_states, batch)

    def new_cache(self, rows: int, capacity: int, slack: int = 0) -> ModelCache:
        return BLTCache(self, rows, capacity, slack)


class LocalEncoder(nn.Module):
    """Bytes to byte states, [n, width], and patch states, [patches, encoded_width]."""

    def __init__(self, config: BLTConfig) -> None:
        super().__init__()
        self.config = config
        width = config.encoder.width
        self.embedding = HashEmbedding(config.ngrams, VOCAB_SIZE, width)
        self.transformer = Transformer(config.encoder)
        if config.pooling == "learned":
            self.queries = Embedding(config.cross_attention.k, width)
        else:
            self.patch_projection = Linear(width, config.encoded_width)
        self.cross_attention = _cross_layers(PatchesReadBytes, config, config.encoder_cross_layers)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        recent = batch.segments.recent(batch.inputs, self.config.ngrams.longest)
        states = self.encode_bytes(recent, self.transformer.span(batch.segments))
        return states[-1], self.encode_patches(states, batch.layout.own, batch.layout.slots)

    def encode_bytes(self, recent: Tensor, span: Span) -> list[Tensor]:
        """The byte states that patches are made from: the last layer's, or every layer's."""
        x, states = self.embedding(recent), []
        for block in self.transformer.layers:
            x = block(x, span)
            states.append(x)
        return states if self.config.cross_attention.encoder == "all" else states[-1:]

    def encode_patches(self, states: list[Tensor], own: Tensor, patches: int) -> Tensor:
        if self.config.pooling == "learned":
            x = self.queries.weight.flatten().expand(patches, -1)
        else:
            pool = max_by_patch if self.config.pooling == "max" else mean_by_patch
            # Back to the bytes' precision: under autocast, residual streams stay in fp32.
            x = self.patch_projection(pool(states[0], own, patches)).to(states[0].dtype)
        for attention, byte_states in zip(self.cross_attention, states, strict=False):
            x = attention(x.unflatten(1, (self.config.cross_attention.k, -1)), byte_states, own).flatten(1)
        return x


class LatentTransformer(TensorModule):
    """Causal over the patches of one segment."""

    def __init__(self, config: BLTConfig) -> None:
        super().__init__()
        inputs, width = config.encoded_width, config.latent.width
        self.projection = Linear(inputs, width) if inputs != width else None
        self.transformer = Transformer(config.latent)

    def forward(self, patch_states: Tensor, patches: PatchLayout) -> Tensor:
        return self.transform(patch_states, self.transformer.span(patches.segments))

    def transform(self, x: Tensor, span: Span) -> Tensor:
        return self.transformer(self.project(x), span)

    def project(self, x: Tensor) -> Tensor:
        return x if self.projection is None else self.projection(x).to(x.dtype)


class LocalDecoder(TensorModule):
    """Byte states, and the latest finished patch at each, to logits."""

    def __init__(self, config: BLTConfig) -> None:
        super().__init__()
        self.k = config.cross_attention.k
        self.patch_projection = Linear(config.latent.width, config.decoded_width)
        self.cross_attention = _cross_layers(BytesReadPatches, config, config.decoder_cross_layers)
        self.transformer = Transformer(config.decoder)
        self.norm = RMSNorm(config.decoder.width, config.decoder.norm_eps)
        self.head = Linear(config.decoder.width, VOCAB_SIZE)

    def forward(self, byte_states: Tensor, patch_states: Tensor, batch: Batch) -> Tensor:
        span = self.transformer.span(batch.segments)
        return self.decode(byte_states, self.memories(patch_states), batch.layout.read, span)

    def memories(self, patch_states: Tensor) -> list[Tensor]:
        """What bytes read of each patch: keys and values for each cross-attention, or else one vector."""
        x = self.patch_projection(patch_states)
        layers = [layer for layer in self.cross_attention if isinstance(layer, CrossAttention)]
        return [layer.keys_and_values(x.unflatten(1, (self.k, -1))) for layer in layers] or [x]

    def decode(self, x: Tensor, memories: list[Tensor], read: Tensor | None, span: Span) -> Tensor:
        """`read` is each position's row of the memories; None if they have a row a position."""
        crossings = list(zip(self.cross_attention, memories, strict=False))
        if not crossings:
            x = x + (memories[0] if read is None else torch.index_select(memories[0], 0, read))
        for layer, block in enumerate(self.transformer.layers):
            if layer < len(crossings):
                attention, memory = crossings[layer]
                x = attention(x, memory, read)
            x = block(x, span)
        return self.head(self.norm(x))


def _cross_layers(direction: type[CrossAttention], config: BLTConfig, count: int) -> nn.ModuleList:
    local, scale = config.encoder, config.cross_attention.residual_scale
    return nn.ModuleList(
        direction(local.width, config.cross_heads, local.norm_eps, scale, layer) for layer in range(count)
    )
