"""Keys and values kept between steps of generation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import Segments
from blt.nn.rope import rotations
from blt.nn.single_step import Array, BlockStep, suits
from blt.nn.transformer import Block, Span, Transformer


class KVCache:
    """One stack's keys and values, for `rows` sequences of up to `capacity` positions each.

    A row is a ring: its p-th entry lies in slot `p % size`. Keys carry their rotation, so their order
    does not matter, and a windowed stack needs only `window` slots however ragged the rows are.
    `slack` more slots allow that many positions to be taken back, or added at once beyond the first.
    """

    def __init__(self, stack: Transformer, rows: int, capacity: int, slack: int = 0) -> None:
        config, like = stack.config, next(stack.parameters())
        self.stack, self.device = stack, like.device
        self.window = min(config.window or capacity, capacity)
        self.size = min(self.window + slack, capacity)
        shape = (rows, config.key_heads, self.size, config.head_width)
        self.layers = [(like.new_zeros(shape), like.new_zeros(shape)) for _ in range(config.layers)]
        self.rotations = rotations(config, torch.arange(capacity, device=self.device))
        self.lengths = [0] * rows
        self.block_steps: list[BlockStep] = []
        if suits(like, config.width):
            self.block_steps = [
                BlockStep(block, *self.layers[block.layer])
                for block in stack.layers
                if isinstance(block, Block)
            ]
            self._turns = torch.view_as_complex(self.rotations).numpy()

    def fill(self, row: int, segments: Segments) -> Span:
        """The span for an ordinary parallel pass, whose keys and values replace the row's."""
        span, n = self.stack.span(segments), len(segments.positions)
        slots = torch.arange(max(n - self.size, 0), n, device=self.device) % self.size
        self.lengths[row] = n

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            for kept, new in zip(self.layers[layer], (k, v), strict=True):
                kept[row, :, slots] = new[-self.size :].transpose(0, 1)
            return span.attend(layer, q, k, v)

        return Span(span.rotation, attend)

    def extend(self, rows: Sequence[int], count: int, positions: list[list[int]] | None = None) -> Span:
        """The span for `count` more positions on each of `rows` (ascending), laid out row by row.

        `positions` says how far each lies into its segment, where a row holds several segments.
        """
        starts = [self.lengths[row] for row in rows]
        for row in rows:
            self.lengths[row] += count
        used = min(max(starts) + count, self.size)
        adjacent = rows[-1] - rows[0] + 1 == len(rows)
        which = slice(rows[0], rows[-1] + 1) if adjacent else self._tensor(rows)

        groups = [(slice(None), which)]
        if not adjacent and self.device.type == "cpu":
            # Gathering the rows would copy all their keys, which costs a CPU more than a call for each.
            groups = [(slice(index, index + 1), slice(row, row + 1)) for index, row in enumerate(rows)]

        in_step = count == 1 and positions is None and adjacent and min(starts) == max(starts)
        mask = None
        where: tuple[slice | Tensor, slice, int | Tensor]
        if in_step and used <= self.window:
            where = (which, slice(None), starts[0] % self.size)
            rotation = self.rotations[starts[0]]
        else:
            entries = self._tensor([range(start, start + count) for start in starts])
            within = entries if positions is None else self._tensor(positions)
            where = (self._tensor(rows).repeat_interleave(count), slice(None), entries.flatten() % self.size)
            rotation = self.rotations[within.flatten()]
            mask = self._mask(entries, within, used)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            keys, values = self.layers[layer]
            keys[where], values[where] = k, v
            queries = q.unflatten(0, (-1, count)).transpose(1, 2)
            parts = [
                F.scaled_dot_product_attention(
                    queries[among],
                    keys[held, :, :used],
                    values[held, :, :used],
                    None if mask is None else mask[among],
                    enable_gqa=True,
                )
                for among, held in groups
            ]
            return (parts[0] if len(parts) == 1 else torch.cat(parts)).transpose(1, 2).flatten(0, 1)

        return Span(rotation, attend)

    def advance(self, row: int, position: int | None = None) -> tuple[Any, ...]:
        """As `extend` by one position of one row, but gives the arguments of the `block_steps`."""
        entry = self.lengths[row]
        self.lengths[row] += 1
        position = entry if position is None else position
        slot, used, visible = entry % self.size, min(entry + 1, self.size), min(position + 1, self.window)
        hidden = (slot - np.arange(used)) % self.size >= visible if visible < used else None
        return self._turns[position], row, slot, used, hidden

    def step(self, x: Array, row: int, position: int | None = None) -> list[Array]:
        """Each layer's output for one more position of one row. Needs `block_steps`."""
        place = self.advance(row, position)
        return [x := block(x, *place) for block in self.block_steps]

    def rewind(self, row: int, count: int) -> None:
        self.lengths[row] -= count

    def _mask(self, entries: Tensor, positions: Tensor, used: int) -> Tensor:
        """[rows, 1, count, used], to be added to the scores."""
        newest = entries[:, -1:]
        held = newest - (newest - torch.arange(used, device=self.device)) % self.size
        age = entries[:, :, None] - held[:, None, :]
        visible = (age >= 0) & (age <= positions.clamp(max=self.window - 1)[:, :, None])
        return torch.where(visible, 0.0, -torch.inf)[:, None].to(self.layers[0][0].dtype)

    def _tensor(self, values: Sequence[object]) -> Tensor:
        return torch.tensor(values, device=self.device)
