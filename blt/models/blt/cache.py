"""BLT's state during generation: the local models step once per byte, the latent one once per patch."""

from collections.abc import Sequence
from dataclasses import replace

from blt.batch import Batch
from blt.models.blt.parts import LatentTransformer, LocalDecoder, LocalEncoder
from blt.models.cache import Cache, Members, weights_in
from blt.nn.cache import StackCache
from blt.nn.stepping import Array, Placement, Places, Room


class BLTCache(Cache):
    def __init__(
        self, encoder: LocalEncoder, latent: LatentTransformer, decoder: LocalDecoder, room: Room
    ) -> None:
        config, like, arrays = encoder.config, decoder.norm.weight, room.arrays
        super().__init__(room, config.ngrams.ids_for_a_step(room.entries))
        self.patch_cost = weights_in(latent) / weights_in(encoder.transformer, decoder)
        self.parts = encoder, latent, decoder
        self.encoder, self.latent, self.decoder = (
            arrays.twin(encoder),
            arrays.twin(latent),
            arrays.twin(decoder),
        )
        self.encoder_cache = StackCache(encoder.transformer, room)
        self.latent_cache = StackCache(latent.transformer, replace(room, entries=room.patches))
        self.decoder_cache = StackCache(decoder.transformer, room)
        # A patch is pooled when it ends, from its bytes' states. It may be as long as the row.
        self._byte_states = [
            like.new_zeros(room.rows, room.entries, config.encoder.width)
            for _ in range(max(config.encoder_cross_layers, 1))
        ]
        # What the decoder reads of the last few patches.
        self._offers = [
            like.new_zeros(room.rows, room.slack + 2, *each.shape[1:])
            for each in decoder.keys_and_values(like.new_zeros(1, config.latent.width))
        ]
        self.byte_states, self.offers = (
            [*map(arrays.twin, each)] for each in (self._byte_states, self._offers)
        )

    def fill(self, rows: Sequence[Sequence[int]], batch: Batch) -> None:
        super().fill(rows, batch)
        (encoder, latent, decoder), layout, segments = self.parts, batch.layout, batch.segments
        states = encoder.states_to_pool(
            encoder.embedding.of(batch), self.encoder_cache.filling(rows, segments)
        )
        patches = latent.project(encoder.patches_of(states, layout.own, layout.slots))
        offers = decoder.keys_and_values(
            latent.transformer(patches, self.latent_cache.filling(rows, layout.segments))
        )
        decoder.decode(states[-1], offers, layout.read, self.decoder_cache.filling(rows, segments))
        for kept, new in zip(self._byte_states, states, strict=True):
            Placement(rows, segments.lengths).store(kept, new)
        by_patch = Placement(rows, layout.segments.lengths)
        for kept, new in zip(self._offers, offers, strict=True):
            by_patch.store(kept, new)

    def read(self, ids: Array, at: Places) -> None:
        super().read(ids, at)
        embedded = self.encoder.embedding(self.recent_ids(at.rows, at.entries))
        states = self.encoder.states_to_pool(embedded, self.encoder_cache.at(at))
        for kept, new in zip(self.byte_states, states, strict=True):
            kept[at.rows, at.entries] = new

    def close(self, at: Places, members: Members) -> None:
        states = [kept[members.rows, members.entries] for kept in self.byte_states]
        patches = self.latent.project(
            self.encoder.patches_of(states, members.own, members.slots)[: len(at.rows)]
        )
        offers = self.decoder.keys_and_values(self.latent.transformer(patches, self.latent_cache.at(at)))
        slots = at.entries % self.offers[0].shape[1]
        for kept, new in zip(self.offers, offers, strict=True):
            kept[at.rows, slots] = new

    def predict(self, at: Places) -> Array:
        slots = at.patches % self.offers[0].shape[1]
        offers = [kept[at.rows, slots] for kept in self.offers]
        states = self.byte_states[-1][at.rows, at.entries]
        return self.decoder.decode(states, offers, None, self.decoder_cache.at(at))
