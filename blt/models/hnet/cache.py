"""H-Net's state during generation. Each level steps only when the one outside it has ended a patch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import torch
from torch import Tensor, nn

from blt.batch import Batch, Segments
from blt.models.cache import Cache, PatchBytes, weights_in
from blt.models.hnet.parts import Chunks, Decoder, Encoder, Latent, blend
from blt.nn.cache import Array, CacheSize, PrefillRows, StepPositions
from blt.nn.hash_embedding import HashEmbedding
from blt.nn.kernels.by_patch import max_by_patch
from blt.nn.kernels.scan import FadingSums
from blt.nn.layers import Linear
from blt.nn.mixers.base import MixContext
from blt.nn.transformer import StackCache, Transformer


class _HNet(Protocol):
    embedding: HashEmbedding
    latent: Latent
    head: Linear

    @property
    def stages(self) -> list[tuple[Encoder, Decoder]]: ...

    def through(
        self, batch: Batch, context_of: Callable[[Transformer, Segments], MixContext]
    ) -> tuple[Tensor, list[Chunks], list[Tensor]]: ...


class _Stage:
    """Keeps the last few of its encoder's states and chances by position, and of its smoothed states by patch."""

    def __init__(self, encoder: Encoder, decoder: Decoder, capacity: CacheSize) -> None:
        self.encoder, self.decoder, self.size = encoder, decoder, capacity.ring(2)
        self.encoder_cache, self.decoder_cache = (
            StackCache(each.transformer, capacity) for each in (encoder, decoder)
        )
        self.states = decoder.norm.weight.new_zeros(capacity.rows, self.size, decoder.width)
        self.chances = torch.ones(capacity.rows, self.size, device=capacity.arrays.device)
        self.smoothed = FadingSums(replace(capacity, entries=capacity.patches), 1, decoder.width)

    def prefill(self, rows: Sequence[Sequence[int]], chunks: Chunks, smoothed: Tensor) -> None:
        by_position = PrefillRows(rows, chunks.segments.lengths)
        by_position.store(self.states, chunks.states)
        if chunks.chances is not None:
            by_position.store(self.chances, chunks.chances)
        PrefillRows(rows, chunks.layout.segments.lengths).store(self.smoothed.sums, smoothed[:, None])

    def read(self, x: Tensor, at: StepPositions) -> None:
        self.states[at.rows, at.entries % self.size] = states = self.encoder(x, self.encoder_cache.at(at))
        if self.encoder.router:
            previous = self.states[at.rows, (at.entries - 1) % self.size]
            self.chances[at.rows, at.entries % self.size] = self.encoder.router(
                previous, states, at.entries == 0
            )

    def close(
        self, at: StepPositions, last: Tensor, inner: Callable[[Tensor, StepPositions], Tensor]
    ) -> None:
        """`at` counts patches, and `last` has the entry that ends each."""
        x = inner(self.encoder.widened(self.states[at.rows, last % self.size]), at)[:, : self.decoder.width]
        if self.encoder.router:
            self.smoothed.step(*blend(self.chances[at.rows, last % self.size], x), at)
        else:
            self.smoothed.keep(at.rows, at.entries, x[:, None].float())

    def decode(self, at: StepPositions) -> Tensor:
        states, read = (
            self.states[at.rows, at.entries % self.size],
            self.smoothed.at(at.rows, at.patches)[:, 0],
        )
        decoded: Tensor = self.decoder(states, read, self.decoder_cache.at(at))
        return decoded


class HNetCache(Cache):
    def __init__(self, model: _HNet, capacity: CacheSize) -> None:
        super().__init__(capacity, model.embedding.config.ids_for_a_step(capacity.entries))
        self.model, self.capacity, inner_capacity = (
            capacity.arrays.twin(model),
            capacity,
            replace(capacity, entries=capacity.patches),
        )
        (first, *middle) = model.stages
        self.stages = [_Stage(*first, capacity), *(_Stage(*each, inner_capacity) for each in middle)]
        self.latent_cache = StackCache(model.latent.transformer, inner_capacity)
        self.finds_patches = first[0].router is not None
        inner: list[nn.Module] = [model.latent, *(part for each in middle for part in each)]
        self.patch_cost = weights_in(*inner) / weights_in(*first, model.head)
        # For each patch of the first stage: the latest of the second that has ended. The host never learns these.
        self.inner_patches = torch.zeros(
            capacity.rows, capacity.patches, dtype=torch.int64, device=capacity.arrays.device
        )

    def ends_in(self, batch: Batch) -> Tensor:
        encoder = self.stages[0].encoder
        chances = encoder.chances(encoder(self.model.embedding.of(batch), batch.segments), batch.segments)
        assert chances is not None
        return chances > 0.5

    def ends_at(self, at: StepPositions) -> Array:
        return self.stages[0].chances[at.rows, at.entries % self.stages[0].size] > 0.5

    def prefill(self, rows: Sequence[Sequence[int]], batch: Batch) -> None:
        super().prefill(rows, batch)
        caches = {self.model.latent.transformer: self.latent_cache}
        for stage in self.stages:
            caches |= {
                stage.encoder.transformer: stage.encoder_cache,
                stage.decoder.transformer: stage.decoder_cache,
            }
        _, all_chunks, smoothed = self.model.through(
            batch, lambda stack, over: caches[stack].prefilling(rows, over)
        )
        for stage, chunks, states in zip(self.stages, all_chunks, smoothed, strict=True):
            stage.prefill(rows, chunks, states)
        for chunks in all_chunks[1:]:
            within_row = chunks.layout.segments.positions[chunks.layout.read]
            PrefillRows(rows, chunks.segments.lengths).store(self.inner_patches, within_row)

    def read(self, ids: Array, at: StepPositions) -> None:
        super().read(ids, at)
        self.stages[0].read(self.model.embedding(self.recent_ids(at.rows, at.entries)), at)

    def close(self, at: StepPositions, patch_bytes: PatchBytes) -> None:
        last = max_by_patch(patch_bytes.entries, patch_bytes.own, patch_bytes.slots)[: len(at.rows)]
        self.stages[0].close(at, last, self._middle if self.stages[1:] else self._latent)

    def predict(self, at: StepPositions) -> Array:
        return self.model.head(self.stages[0].decode(at))

    def _latent(self, x: Tensor, at: StepPositions) -> Tensor:
        states: Tensor = self.model.latent(x, self.latent_cache.at(at))
        return states

    def _middle(self, x: Tensor, at: StepPositions) -> Tensor:
        stage = self.stages[1]
        stage.read(x, at)
        ends = stage.chances[at.rows, at.entries % stage.size] > 0.5
        # A row's positions in this step stand together, and count on from the one before the first.
        order = torch.arange(len(x), device=x.device)
        first = (order * (at.rows != at.rows.roll(1))).cummax(0).values
        before = torch.where(at.entries > 0, self.inner_patches[at.rows, at.entries - 1], -1)[first]
        ended = ends.cumsum(0)
        self.inner_patches[at.rows, at.entries] = patches = before + ended - (ended - ends.long())[first]
        if (
            self.capacity.has_fixed_shapes
        ):  # A row with no end is given its next patch, which the true one overwrites.
            entries = patches + ~ends
            stage.close(at._replace(entries=entries, positions=entries), at.entries, self._latent)
        elif len(chosen := ends.nonzero()[:, 0]):
            rows, entries = at.rows[chosen], patches[chosen]
            stage.close(
                StepPositions(rows, entries, entries, entries, rows, at.used, 0),
                at.entries[chosen],
                self._latent,
            )
        return stage.decode(at._replace(patches=patches))
