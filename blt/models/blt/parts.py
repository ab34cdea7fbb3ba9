"""The three parts of BLT (the paper's section 3)."""

from itertools import zip_longest

import torch
from torch import Tensor, nn

from blt.batch import VOCAB_SIZE, Batch, PatchLayout
from blt.models.blt.config import BLTSizes
from blt.nn.cross_attention import BytesAddPatches, BytesReadPatches, PatchesReadBytes
from blt.nn.hash_embedding import HashEmbedding
from blt.nn.kernels.by_patch import max_by_patch, mean_by_patch, same_for_each_patch
from blt.nn.layers import RMSNorm, TensorModule, embedding, linear
from blt.nn.mixers.base import MixContext
from blt.nn.transformer import Transformer


def _as_precise_as(stream: Tensor, x: Tensor) -> Tensor:
    """Under autocast, the patches' residual stream takes the precision of the bytes'."""
    return x if x.dtype == stream.dtype else x.to(stream.dtype)


class LocalEncoder(nn.Module):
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

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Byte states, [n, width], and patch states, [slots, encoded_width]."""
        x = self.embedding.of(batch)
        if self.config.has_bf16_streams and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        patch_states = x.new_empty(0)  # None have been made yet.
        for depth, layer in enumerate(self.transformer.layers, -self.first_pooled):
            x = layer(x, batch.segments)
            if depth >= 0:
                patch_states = self._updated(depth, patch_states, x, batch.layout)
        return x, patch_states

    def _updated(self, depth: int, patch_states: Tensor, byte_states: Tensor, layout: PatchLayout) -> Tensor:
        """Under FSDP this is a graph of its own, which a count of slots among its arguments would tie to that count."""
        if depth == 0:
            patch_states = self.pool(byte_states, layout.own, layout.slots)
        return self.cross_attend(depth, patch_states, byte_states, layout.own)

    def states_to_pool(self, embedded: Tensor, context: MixContext) -> list[Tensor]:
        """For a cache, which pools a patch only once it has ended. The last are those that the decoder reads."""
        states = [embedded]
        for layer in self.transformer.layers:
            states.append(layer(states[-1], context))
        return states[1 + self.first_pooled :]

    def patches_of(self, states: list[Tensor], own: Tensor, patches: int) -> Tensor:
        """From what `states_to_pool` gave."""
        patch_states = self.pool(states[0], own, patches)
        for index, byte_states in enumerate(states):
            patch_states = self.cross_attend(index, patch_states, byte_states, own)
        return patch_states

    def pool(self, byte_states: Tensor, own: Tensor, patches: int) -> Tensor:
        """Each patch's first state. `own` is the patch of each byte."""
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

    layers_in_steps = ("projection", "transformer")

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
        """What each cross-attention offers the bytes of each patch."""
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
