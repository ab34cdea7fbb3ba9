"""The three parts of BLT (the paper's section 3)."""

from itertools import zip_longest

import torch
from torch import Tensor, nn

from blt.batch import VOCAB_SIZE, Batch, PatchLayout
from blt.models.blt.config import BLTSizes
from blt.nn.cross_attention import BytesAddPatches, BytesReadPatches, PatchesReadBytes
from blt.nn.hash_embedding import HashEmbedding
from blt.nn.kernels.by_patch import max_by_patch, mean_by_patch, same_for_each_patch
from blt.nn.layers import RMSNorm, StepModule, TensorModule, embedding, linear
from blt.nn.mixers.base import MixContext
from blt.nn.transformer import Transformer


def _as_precise_as(stream: Tensor, x: Tensor) -> Tensor:
    """Under autocast, the patches' residual stream takes the precision of the bytes'."""
    return x if x.dtype == stream.dtype else x.to(stream.dtype)


class LocalEncoder(StepModule):
    runs_on_numpy = True
    layers_in_steps = (
        "embedding",
        "transformer",
        "queries",
        "by_patch",
        "patch_projection",
        "cross_attention",
    )

    def __init__(self, config: BLTSizes) -> None:
        super().__init__()
        self.config = config
        width = config.encoder.width
        self.embedding = HashEmbedding(config.ngrams, VOCAB_SIZE, width)
        self.transformer = Transformer(config.encoder)
        self.by_patch = {"max": max_by_patch, "mean": mean_by_patch, "learned": same_for_each_patch}[
            config.pooling
        ]
        if config.pooling == "learned":
            self.queries = embedding(config.cross_attention.k, width)
        else:
            self.patch_projection = linear(width, config.encoded_width)
        self.cross_attention = nn.ModuleList(
            PatchesReadBytes(*config.cross_attention_sizes, layer)
            for layer in range(config.encoder_cross_layers)
        )
        # Patches are made from the last layer's byte states, or from every layer's.
        self.first_pooled = 0 if config.cross_attention.encoder == "all" else config.encoder.layers - 1
        self.has_bf16_streams = config.mixers_declare("takes_bf16")

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Byte states, [n, width], and patch states, [slots, encoded_width]."""
        states = self.byte_states(self.embed(batch), batch.segments)
        return states[-1], self.patch_states(states, batch.layout.own, batch.layout.slots)

    def embed(self, batch: Batch) -> Tensor:
        x = self.embedding.of(batch)
        if self.has_bf16_streams and torch.is_autocast_enabled(x.device.type):
            return x.to(torch.get_autocast_dtype(x.device.type))
        return x

    def byte_states(self, embedded: Tensor, context: MixContext) -> list[Tensor]:
        """After each layer that patches are made from. The decoder reads the last."""
        states = [embedded]
        for layer in self.transformer.layers:
            states.append(layer(states[-1], context))
        return states[1 + self.first_pooled :]

    def patch_states(self, byte_states: list[Tensor], own: Tensor, patches: int) -> Tensor:
        """`own` is the patch of each byte."""
        patch_states = self.pool(byte_states[0], own, patches)
        for index, states in enumerate(byte_states):
            patch_states = self.cross_attend(index, patch_states, states, own)
        return patch_states

    def pool(self, byte_states: Tensor, own: Tensor, patches: int) -> Tensor:
        """Each patch's first state."""
        if self.config.pooling == "learned":
            return self.by_patch(self.queries.weight.reshape(-1), own, patches)
        return _as_precise_as(byte_states, self.patch_projection(self.by_patch(byte_states, own, patches)))

    def cross_attend(self, index: int, patch_states: Tensor, byte_states: Tensor, own: Tensor) -> Tensor:
        if not self.cross_attention:
            return patch_states
        queries = patch_states.reshape(patch_states.shape[0], self.config.cross_attention.k, -1)
        attended: Tensor = self.cross_attention[index](queries, byte_states, own)
        return attended.reshape(patch_states.shape)


class LatentTransformer(TensorModule):
    """Causal over the patches of one segment."""

    layers_in_steps, runs_on_numpy = ("projection", "transformer"), True

    def __init__(self, config: BLTSizes) -> None:
        super().__init__()
        inputs, width = config.encoded_width, config.latent.width
        self.projection = linear(inputs, width) if inputs != width else None
        self.transformer = Transformer(config.latent)

    def forward(self, patch_states: Tensor, patches: PatchLayout) -> Tensor:
        return self.transformer(self.project(patch_states), patches.segments)

    def project(self, x: Tensor) -> Tensor:
        return x if self.projection is None else _as_precise_as(x, self.projection(x))


class LocalDecoder(TensorModule):
    layers_in_steps = ("patch_projection", "cross_attention", "transformer", "norm", "head")
    runs_on_numpy = True

    def __init__(self, config: BLTSizes) -> None:
        super().__init__()
        self.patch_projection = linear(config.latent.width, config.decoded_width)
        layers = [
            BytesReadPatches(*config.cross_attention_sizes, at) for at in range(config.decoder_cross_layers)
        ]
        self.cross_attention = nn.ModuleList(layers or [BytesAddPatches()])
        self.transformer = Transformer(config.decoder)
        self.norm = RMSNorm(config.decoder.width, config.decoder.norm_eps)
        self.head = linear(config.decoder.width, VOCAB_SIZE)

    def forward(self, byte_states: Tensor, patch_states: Tensor, batch: Batch) -> Tensor:
        """Logits. Each byte reads the latest patch that has ended."""
        return self.decode(byte_states, self.keys_and_values(patch_states), batch.layout.read, batch.segments)

    def keys_and_values(self, patch_states: Tensor) -> list[Tensor]:
        """For each cross-attention, what the bytes read of each patch."""
        x = self.patch_projection(patch_states)
        return [layer.for_bytes(x) for layer in self.cross_attention]  # type: ignore[operator]

    def decode(
        self, x: Tensor, keys_and_values: list[Tensor], read: Tensor | None, context: MixContext
    ) -> Tensor:
        for layer, cross_attention, patch_values in zip_longest(
            self.transformer.layers, self.cross_attention, keys_and_values
        ):
            if cross_attention is not None:
                x = cross_attention(x, patch_values, read)
            x = layer(x, context)
        return self.head(self.norm(x))
