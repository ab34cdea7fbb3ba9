"""BLT's state during generation: the local models step once a byte, the latent one once a patch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from blt.batch import Batch
from blt.nn.cache import KVCache
from blt.nn.cross_attention import CrossAttention
from blt.nn.single_step import CrossStep, EmbeddingStep, NormedLinear

if TYPE_CHECKING:
    from blt.models.blt import BLT


@dataclass
class _Row:
    ids: list[int] = field(default_factory=list)  # After enough zeros to fill the longest n-gram.
    length: int = 0
    patch_stops: list[int] = field(default_factory=list)  # The row's length when each patch ended.
    memories: list[Tensor] = field(default_factory=list)  # Of the last few patches, [layers, …] each.


class BLTCache:
    def __init__(self, model: "BLT", rows: int, capacity: int, slack: int) -> None:
        self.model, self.slack, self.device = model, slack, model.device
        config = model.config
        self.encoder = KVCache(model.encoder.transformer, rows, capacity, slack)
        self.latent = KVCache(model.latent.transformer, rows, capacity, slack)
        self.decoder = KVCache(model.decoder.transformer, rows, capacity, slack)
        # A patch is pooled when it ends, from its bytes' states. It may be as long as the row.
        shape = (max(config.encoder_cross_layers, 1), rows, capacity, config.encoder.width)
        self.byte_states = next(model.parameters()).new_empty(shape)
        self.longest_ngram = config.ngrams.longest
        self.rows = [_Row() for _ in range(rows)]
        if self.decoder.block_steps:
            decoder = model.decoder
            self._embed, self._head = (
                EmbeddingStep(model.encoder.embedding),
                NormedLinear(decoder.norm, decoder.head),
            )
            self._crossings = [
                CrossStep(each) for each in decoder.cross_attention if isinstance(each, CrossAttention)
            ]
            self._to_decoder = decoder.patch_projection.weight.detach().numpy()
            self._byte_states = self.byte_states.numpy()

    def fill(self, row: int, batch: Batch) -> Tensor:
        model, layout, segments = self.model, batch.layout, batch.segments
        recent = segments.recent(batch.inputs, self.longest_ngram)
        states = model.encoder.encode_bytes(recent, self.encoder.fill(row, segments))
        self.byte_states[:, row, : len(batch)] = torch.stack(states)
        patches = model.encoder.encode_patches(states, layout.own, layout.slots)[: layout.count]
        patches = model.latent.transform(
            patches, self.latent.fill(row, segments.of([layout.count], self.device))
        )
        memories = model.decoder.memories(patches)
        self.rows[row] = _Row(
            ids=[0] * self.longest_ngram + batch.inputs.tolist(),
            length=len(batch),
            patch_stops=(layout.ends.nonzero()[:, 0] + 1).tolist(),
            memories=[torch.stack([memory[-1] for memory in memories])],
        )
        return model.decoder.decode(states[-1], memories, layout.read, self.decoder.fill(row, segments))

    def extend(self, rows: Sequence[int], ids: list[list[int]], ends: list[list[bool]]) -> Tensor:
        count = len(ids[0])
        assert count == 1 or len(rows) == 1
        if self.decoder.block_steps and len(rows) == count == 1:
            return self._single_step(rows[0], ids[0][0], ends[0][0])
        byte_states = self._encode(rows, ids)

        finished = []  # (row, start, stop) of each patch that has just ended
        for index, row_ends in zip(rows, ends, strict=True):
            row = self.rows[index]
            for stop, ended in enumerate(row_ends, row.length - count + 1):
                if ended:
                    finished.append((index, row.patch_stops[-1], stop))
                    row.patch_stops.append(stop)
        new_memories = iter(self._latent_step(finished) if finished else ())

        read = []
        for index, row_ends in zip(rows, ends, strict=True):
            memories = self.rows[index].memories
            for ended in row_ends:
                if ended:
                    memories.append(next(new_memories))
                read.append(memories[-1])
            del memories[: -self.slack - 1]
        span = self.decoder.extend(rows, count)
        return self.model.decoder.decode(byte_states, list(torch.stack(read, 1).unbind()), None, span)

    def rewind(self, row: int, count: int) -> None:
        state = self.rows[row]
        state.length -= count
        del state.ids[self.longest_ngram + state.length :]
        while state.patch_stops[-1] > state.length:
            state.patch_stops.pop()
            state.memories.pop()
            self.latent.rewind(row, 1)
        self.encoder.rewind(row, count)
        self.decoder.rewind(row, count)

    def _single_step(self, index: int, new_id: int, ended: bool) -> Tensor:
        row = self.rows[index]
        row.ids.append(new_id)
        states = self.encoder.step(self._embed(row.ids[-self.longest_ngram :]), index)
        self._byte_states[:, index, row.length] = states[-len(self._byte_states) :]
        row.length += 1
        if ended:
            row.memories += self._latent_step([(index, row.patch_stops[-1], row.length)])
            row.patch_stops.append(row.length)
            del row.memories[: -self.slack - 1]
        memories, place = row.memories[-1].numpy(), self.decoder.advance(index)
        x = states[-1] if self._crossings else states[-1] + memories[0]
        for layer, block in enumerate(self.decoder.block_steps):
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
        span = self.encoder.extend(rows, len(ids[0]))
        states = self.model.encoder.encode_bytes(torch.tensor(recent, device=self.device), span)
        if len(rows) == 1:
            self.byte_states[:, rows[0], position[0] : position[-1] + 1] = torch.stack(states)
        else:
            self.byte_states[:, row_index, position] = torch.stack(states)
        return states[-1]

    def _latent_step(self, finished: list[tuple[int, int, int]]) -> Sequence[Tensor]:
        model = self.model
        states = torch.cat([self.byte_states[:, row, start:stop] for row, start, stop in finished], dim=1)
        own = [patch for patch, (_, start, stop) in enumerate(finished) for _ in range(start, stop)]
        patches = model.encoder.encode_patches(
            list(states.unbind()), torch.tensor(own, device=self.device), len(finished)
        )
        rows = sorted({row for row, _, _ in finished})
        if self.latent.block_steps and self.decoder.block_steps and len(finished) == 1:
            x = self._to_decoder.dot(self.latent.step(model.latent.project(patches)[0].numpy(), rows[0])[-1])
            return [torch.from_numpy(np.array([each.keys_and_values(x) for each in self._crossings] or [x]))]
        patches = model.latent.transform(patches, self.latent.extend(rows, len(finished) // len(rows)))
        return torch.stack(model.decoder.memories(patches), 1).unbind()
