"""A converted model's state during generation: the byte layers step once per byte, and the teacher once per patch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from blt.batch import Batch, Segments
from blt.models.byte_lm import ByteLMCache
from blt.models.cache import Cache, PatchBytes, weights_in
from blt.models.converted.parts import Decoder, Encoder, Projection, plain_ids
from blt.models.converted.trie import BARE, ENDS_PATCH, Trie, Walk, flags_of
from blt.models.token_lm import TokenLM
from blt.nn.cache import Array, CacheSize, PrefillRows, StepPositions
from blt.nn.kernels.by_patch import max_by_patch
from blt.nn.mixers.base import MixContext
from blt.nn.transformer import StackCache, Transformer


class States(NamedTuple):
    encoded: Tensor  # [n, width]
    walk: Walk
    tokens: Tensor  # [slots]: what the teacher has read
    latent: Tensor  # [slots, its width]
    decoded: Tensor  # [n, width]


class _Converted(Protocol):
    projection: Projection
    latent: TokenLM
    trie: Trie
    encoder: Encoder
    decoder: Decoder

    def through(self, batch: Batch, context_of: Callable[[Transformer, Segments], MixContext]) -> States: ...


class ConvertedCache(Cache):
    finds_patches = True

    def __init__(self, model: _Converted, capacity: CacheSize) -> None:
        super().__init__(capacity, model.encoder.embedding.config.ids_for_a_step(capacity.entries))
        self.model, twin, like = model, capacity.arrays.twin, model.decoder.norm.weight
        self.patch_cost = weights_in(model.latent) / weights_in(model.encoder.transformer, model.decoder)
        self.encoder, self.projection, self.decoder = (
            twin(model.encoder),
            twin(model.projection),
            twin(model.decoder),
        )
        self.trie, self.last_of = twin(model.trie), twin(max_by_patch)
        self.teacher = ByteLMCache(model.latent, replace(capacity, entries=capacity.patches))
        self.encoder_cache = StackCache(model.encoder.transformer, capacity)
        self.decoder_cache = StackCache(model.decoder.transformer, capacity)
        rows, self.ring = capacity.rows, capacity.rollback + 2
        self._encoded = like.new_zeros(rows, capacity.entries, len(like))
        self._walks = torch.zeros(
            rows, capacity.entries, len(Walk._fields), dtype=torch.int64, device=like.device
        )
        # Of the last few patches: what the decoder reads of each, and the teacher's prediction.
        self._hints = like.new_zeros(rows, self.ring, len(like))
        self._sums = like.new_zeros(rows * self.ring, len(model.trie.order) + 1, dtype=torch.float64)
        self.encoded, self.walks, self.hints, self.sums = map(
            twin, (self._encoded, self._walks, self._hints, self._sums)
        )
        self.xp = capacity.arrays.xp

    def ends_in(self, batch: Batch) -> Tensor:
        ends: Tensor = flags_of(batch.inputs) == ENDS_PATCH
        return ends

    def ends_at(self, at: StepPositions) -> Array:
        return flags_of(self.ids[at.rows, at.entries]) == ENDS_PATCH

    def prefill(self, rows: Sequence[Sequence[int]], batch: Batch) -> None:
        super().prefill(rows, batch)
        model, patches = self.model, batch.layout.segments
        caches = {
            model.encoder.transformer: self.encoder_cache,
            model.decoder.transformer: self.decoder_cache,
        }

        def context_of(stack: Transformer, segments: Segments) -> MixContext:
            if stack in caches:
                return caches[stack].prefilling(rows, segments)
            return self.teacher.stack.prefilling(rows, segments, patches.lengths)

        states, by_byte = model.through(batch, context_of), PrefillRows(rows, batch.segments.lengths)
        Cache.prefill(self.teacher, rows, replace(batch, inputs=states.tokens, segments=patches))
        by_byte.store(self._encoded, states.encoded)
        by_byte.store(self._walks, torch.stack(states.walk, 1))
        latest = states.latent[patches.offsets[1:-1].long() - 1]
        hints, sums = model.decoder.from_latent(latest), model.trie.sums(model.latent.head(latest))
        for alike, count, hint, own in zip(rows, patches.lengths, hints, sums, strict=False):
            for row in alike:
                slot = (count - 1) % self.ring
                self._hints[row, slot], self._sums[row * self.ring + slot] = hint, own

    def read(self, ids: Array, at: StepPositions) -> None:
        super().read(ids, at)
        embedded = self.encoder.embedding(plain_ids(self.recent_ids(at.rows, at.entries)))
        self.encoded[at.rows, at.entries] = self.encoder(embedded, ids, self.encoder_cache.at(at))
        walk = self.trie.step(ids, Walk(*self.walks[at.rows, at.entries - 1].T))
        self.walks[at.rows, at.entries] = self.xp.stack(walk, 1)

    def close(self, at: StepPositions, patch_bytes: PatchBytes) -> None:
        last = self.last_of(patch_bytes.entries, patch_bytes.own, patch_bytes.slots)[: len(at.rows)]
        forgets_start = (self.ids[at.rows, 0] == BARE) & (at.entries > 0)
        own = at._replace(positions=at.entries - 1 * forgets_start, least=at.least - 1)
        self.teacher.read(self.walks[at.rows, last, 3], own)
        teacher, x = (
            self.teacher.twin,
            self.teacher.embedded(own) + self.projection(self.encoded[at.rows, last]),
        )
        states, slots = (
            teacher.norm(teacher.transformer(x, self.teacher.stack.at(own))),
            at.entries % self.ring,
        )
        self.hints[at.rows, slots] = self.decoder.from_latent(states)
        self.sums[at.rows * self.ring + slots] = self.trie.sums(teacher.head(states))

    def predict(self, at: StepPositions) -> Array:
        slots = at.patches % self.ring
        x = self.encoded[at.rows, at.entries] + self.hints[at.rows, slots]
        prior = self.trie.prior(
            self.sums, at.rows * self.ring + slots, Walk(*self.walks[at.rows, at.entries].T)
        )
        return self.decoder(self.decoder.transformer(x, self.decoder_cache.at(at)), prior)
