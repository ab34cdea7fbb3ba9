"""BLT's state during generation: the local models step once per byte, the latent one once per patch."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from blt.batch import Batch, Segments
from blt.models.blt.parts import LatentTransformer, LocalDecoder, LocalEncoder
from blt.nn.cache import StackCache
from blt.nn.cross_attention import CrossAttention
from blt.nn.mixers.base import Span
from blt.nn.single_step import CrossStep, EmbeddingStep, NormedLinear, StackStep, numpy_can_step


@dataclass
class _Row:
    ids: list[int] = field(default_factory=list)  # After enough zeros to fill the longest n-gram.
    length: int = 0
    patch_stops: list[int] = field(default_factory=list)  # The row's length when each patch ended.
    memories: list[Tensor] = field(default_factory=list)  # Of the last few patches, [layers, …] each.


class BLTCache:
    def __init__(
        self,
        encoder: LocalEncoder,
        latent: LatentTransformer,
        decoder: LocalDecoder,
        rows: int,
        capacity: int,
        slack: int,
    ) -> None:
        self.encoder, self.latent, self.decoder = encoder, latent, decoder
        like, config = decoder.norm.weight, encoder.config
        self.slack, self.device = slack, like.device
        self.encoder_cache, self.latent_cache, self.decoder_cache = (
            StackCache(part.transformer, rows, capacity, slack) for part in (encoder, latent, decoder)
        )
        # A patch is pooled when it ends, from its bytes' states. It may be as long as the row.
        self.byte_states = like.new_empty(
            max(config.encoder_cross_layers, 1), rows, capacity, config.encoder.width
        )
        self.longest_ngram = config.ngrams.longest
        self.rows = [_Row() for _ in range(rows)]
        self.in_numpy = numpy_can_step(encoder, self.encoder_cache) and numpy_can_step(
            decoder, self.decoder_cache
        )
        self._latent_step = (
            StackStep(self.latent_cache)
            if self.in_numpy and numpy_can_step(latent, self.latent_cache)
            else None
        )
        if self.in_numpy:
            self._embed, self._head = (
                EmbeddingStep(encoder.embedding),
                NormedLinear(decoder.norm, decoder.head),
            )
            self._encoder_step, self._decoder_step = (
                StackStep(self.encoder_cache),
                StackStep(self.decoder_cache),
            )
            self._crossings = [
                CrossStep(each) for each in decoder.cross_attention if isinstance(each, CrossAttention)
            ]
            self._to_decoder = decoder.patch_projection.weight.detach().numpy()
            self._byte_states = self.byte_states.numpy()

    def fill(self, row: int, batch: Batch) -> Tensor:
        layout, segments = batch.layout, batch.segments
        recent = segments.recent(batch.inputs, self.longest_ngram)
        states = self._encode_bytes(recent, self.encoder_cache.fill(row, segments))
        self.byte_states[:, row, : len(batch)] = torch.stack(states)
        patches = self.latent.project(self._encode_patches(states, layout.own, layout.slots)[: layout.count])
        span = self.latent_cache.fill(row, Segments.of([layout.count], self.device))
        memories = self.decoder.keys_and_values(self.latent.transformer(patches, span))
        self.rows[row] = _Row(
            ids=[0] * self.longest_ngram + batch.inputs.tolist(),
            length=len(batch),
            patch_stops=(layout.ends.nonzero()[:, 0] + 1).tolist(),
            memories=[torch.stack([memory[-1] for memory in memories])],
        )
        return self.decoder.decode(states[-1], memories, layout.read, self.decoder_cache.fill(row, segments))

    def extend(self, rows: Sequence[int], ids: list[list[int]], ends: list[list[bool]]) -> Tensor:
        count = len(ids[0])
        assert count == 1 or len(rows) == 1
        if self.in_numpy and len(rows) == count == 1:
            return self._single_step(rows[0], ids[0][0], ends[0][0])
        byte_states = self._encode(rows, ids)

        finished = []  # (row, start, stop) of each patch that has just ended
        for index, row_ends in zip(rows, ends, strict=True):
            row = self.rows[index]
            for stop, ended in enumerate(row_ends, row.length - count + 1):
                if ended:
                    finished.append((index, row.patch_stops[-1], stop))
                    row.patch_stops.append(stop)
        new_memories = iter(self._run_latent(finished) if finished else ())

        read = []
        for index, row_ends in zip(rows, ends, strict=True):
            memories = self.rows[index].memories
            for ended in row_ends:
                if ended:
                    memories.append(next(new_memories))
                read.append(memories[-1])
            del memories[: -self.slack - 1]
        span = self.decoder_cache.extend(rows, count)
        return self.decoder.decode(byte_states, list(torch.stack(read, 1).unbind()), None, span)

    def rewind(self, row: int, count: int) -> None:
        state = self.rows[row]
        state.length -= count
        del state.ids[self.longest_ngram + state.length :]
        while state.patch_stops[-1] > state.length:
            state.patch_stops.pop()
            state.memories.pop()
            self.latent_cache.rewind(row, 1)
        self.encoder_cache.rewind(row, count)
        self.decoder_cache.rewind(row, count)

    def _single_step(self, index: int, new_id: int, ended: bool) -> Tensor:
        row = self.rows[index]
        row.ids.append(new_id)
        states = self._encoder_step(self._embed(row.ids[-self.longest_ngram :]), index)
        self._byte_states[:, index, row.length] = states[-len(self._byte_states) :]
        row.length += 1
        if ended:
            row.memories += self._run_latent([(index, row.patch_stops[-1], row.length)])
            row.patch_stops.append(row.length)
            del row.memories[: -self.slack - 1]
        memories, place = row.memories[-1].numpy(), self._decoder_step.advance(index)
        x = states[-1] if self._crossings else states[-1] + memories[0]
        for layer, block in enumerate(self._decoder_step.layers):
            if layer < len(self._crossings):
                x = self._crossings[layer](x, memories[layer])
            x = block(x, *place)
        return torch.from_numpy(self._head(x)[None])

    def _encode(self, rows: Sequence[int], ids: list[list[int]]) -> Tensor:
        recent, row_index, position = [], [], []
        for index, new_ids in zip(rows, ids, strict=True):
            row = self.rows[index]
            for new_id in new_ids:
                row.ids.append(new_id)
                recent.append(row.ids[-self.longest_ngram :])
                row_index.append(index)
                position.append(row.length)
                row.length += 1
        span = self.encoder_cache.extend(rows, len(ids[0]))
        states = self._encode_bytes(torch.tensor(recent, device=self.device), span)
        if len(rows) == 1:
            self.byte_states[:, rows[0], position[0] : position[-1] + 1] = torch.stack(states)
        else:
            self.byte_states[:, row_index, position] = torch.stack(states)
        return states[-1]

    def _encode_bytes(self, recent: Tensor, span: Span) -> list[Tensor]:
        """The byte states that patches are made from."""
        x = self.encoder.embedding(recent)
        return [x := layer(x, span) for layer in self.encoder.transformer.layers][self.encoder.first_pooled :]

    def _encode_patches(self, states: Sequence[Tensor], own: Tensor, patches: int) -> Tensor:
        patch_states = self.encoder.pool(states[0], own, patches)
        for index, byte_states in enumerate(states):
            patch_states = self.encoder.cross_attend(index, patch_states, byte_states, own)
        return patch_states

    def _run_latent(self, finished: list[tuple[int, int, int]]) -> Sequence[Tensor]:
        states = torch.cat([self.byte_states[:, row, start:stop] for row, start, stop in finished], dim=1)
        own = [patch for patch, (_, start, stop) in enumerate(finished) for _ in range(start, stop)]
        patches = self._encode_patches(states.unbind(), torch.tensor(own, device=self.device), len(finished))
        patches, rows = self.latent.project(patches), sorted({row for row, _, _ in finished})
        if self._latent_step and len(finished) == 1:
            x = self._to_decoder.dot(self._latent_step(patches[0].numpy(), rows[0])[-1])
            return [torch.from_numpy(np.array([each.keys_and_values(x) for each in self._crossings] or [x]))]
        patches = self.latent.transformer(patches, self.latent_cache.extend(rows, len(finished) // len(rows)))
        return torch.stack(self.decoder.keys_and_values(patches), 1).unbind()
