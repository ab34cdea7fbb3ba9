"""BLT's state during generation: the local models step once per byte, the latent one once per patch."""

from collections.abc import Sequence
from dataclasses import replace

from blt.batch import Batch
from blt.models.blt.parts import LatentTransformer, LocalDecoder, LocalEncoder
from blt.models.cache import Cache, PatchBytes, weights_in
from blt.nn.cache import Array, CacheSize, PrefillRows, StepPositions
from blt.nn.transformer import StackCache


class BLTCache(Cache):
    def __init__(
        self, encoder: LocalEncoder, latent: LatentTransformer, decoder: LocalDecoder, capacity: CacheSize
    ) -> None:
        config, like, arrays = encoder.config, decoder.norm.weight, capacity.arrays
        super().__init__(capacity, config.ngrams.ids_for_a_step(capacity.entries))
        self.patch_cost = weights_in(latent) / weights_in(encoder.transformer, decoder)
        self.parts = encoder, latent, decoder
        self.encoder, self.latent, self.decoder = (
            arrays.twin(encoder),
            arrays.twin(latent),
            arrays.twin(decoder),
        )
        self.encoder_cache = StackCache(encoder.transformer, capacity)
        self.latent_cache = StackCache(latent.transformer, replace(capacity, entries=capacity.patches))
        self.decoder_cache = StackCache(decoder.transformer, capacity)
        # A patch is pooled when it ends, from its bytes' states. It may be as long as the row.
        self._byte_states = [
            like.new_zeros(capacity.rows, capacity.entries, config.encoder.width)
            for _ in range(max(config.encoder_cross_layers, 1))
        ]
        # What the decoder reads of the last few patches.
        self._patch_values = [
            like.new_zeros(capacity.rows, capacity.rollback + 2, *each.shape[1:])
            for each in decoder.keys_and_values(like.new_zeros(1, config.latent.width))
        ]
        self.byte_states, self.patch_values = (
            [*map(arrays.twin, each)] for each in (self._byte_states, self._patch_values)
        )

    def prefill(self, rows: Sequence[Sequence[int]], batch: Batch) -> None:
        super().prefill(rows, batch)
        (encoder, latent, decoder), layout, segments = self.parts, batch.layout, batch.segments
        states = encoder.byte_states(encoder.embed(batch), self.encoder_cache.prefilling(rows, segments))
        patches = latent.project(encoder.patch_states(states, layout.own, layout.slots))
        patch_values = decoder.keys_and_values(
            latent.transformer(patches, self.latent_cache.prefilling(rows, layout.segments))
        )
        decoder.decode(states[-1], patch_values, layout.read, self.decoder_cache.prefilling(rows, segments))
        for kept, new in zip(self._byte_states, states, strict=True):
            PrefillRows(rows, segments.lengths).store(kept, new)
        by_patch = PrefillRows(rows, layout.segments.lengths)
        for kept, new in zip(self._patch_values, patch_values, strict=True):
            by_patch.store(kept, new)

    def read(self, ids: Array, at: StepPositions) -> None:
        super().read(ids, at)
        embedded = self.encoder.embedding(self.recent_ids(at.rows, at.entries))
        states = self.encoder.byte_states(embedded, self.encoder_cache.at(at))
        for kept, new in zip(self.byte_states, states, strict=True):
            kept[at.rows, at.entries] = new

    def close(self, at: StepPositions, patch_bytes: PatchBytes) -> None:
        states = [kept[patch_bytes.rows, patch_bytes.entries] for kept in self.byte_states]
        patches = self.latent.project(
            self.encoder.patch_states(states, patch_bytes.own, patch_bytes.slots)[: len(at.rows)]
        )
        patch_values = self.decoder.keys_and_values(
            self.latent.transformer(patches, self.latent_cache.at(at))
        )
        slots = at.entries % self.patch_values[0].shape[1]
        for kept, new in zip(self.patch_values, patch_values, strict=True):
            kept[at.rows, slots] = new

    def predict(self, at: StepPositions) -> Array:
        slots = at.patches % self.patch_values[0].shape[1]
        patch_values = [kept[at.rows, slots] for kept in self.patch_values]
        states = self.byte_states[-1][at.rows, at.entries]
        return self.decoder.decode(states, patch_values, None, self.decoder_cache.at(at))
