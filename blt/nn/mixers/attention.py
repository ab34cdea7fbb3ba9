"""Llama's self-attention as a mixer, and the keys and values that it keeps in generation."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import Segments
from blt.nn import costs
from blt.nn.attention import Backend, attend
from blt.nn.config import TransformerConfig
from blt.nn.fused import rms_norm
from blt.nn.layers import linear
from blt.nn.mixers.base import Mixer, Step
from blt.nn.rope import rotate, rotations


class Attention(Mixer):
    compiled_methods = (*Mixer.compiled_methods, "queries_keys_values")

    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.backend: Backend = "auto"
        self.qkv = linear(config.width, config.width + 2 * config.key_width, layer)
        self.out = linear(config.width, config.width, layer, config.zero_start)

    def mix(self, x: Tensor, segments: Segments) -> Tensor:
        return self.attend(*self.queries_keys_values(x, self.rotation(segments)), segments)

    def rotation(self, segments: Segments) -> Tensor:
        key = (self.config.head_width, self.config.rope_theta, self.config.rope_scaling)
        if key not in segments.derived:
            segments.derived[key] = rotations(self.config, segments.positions)
        return segments.derived[key]

    def queries_keys_values(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[n, width] to three of [n, heads, head_width]."""
        heads, key_heads = self.config.heads, self.config.key_heads
        qkv = self.qkv(x).unflatten(1, (heads + 2 * key_heads, -1))
        qk, v = qkv.split_with_sizes([heads + key_heads, key_heads], dim=1)
        if self.config.qk_norm:
            qk = rms_norm(qk, qk.new_ones(qk.shape[-1]), self.config.norm_eps)
        q, k = rotate(qk, rotation).split_with_sizes([heads, key_heads], dim=1)
        # As a view, v would keep the unrotated queries and keys alive until the backward pass.
        return q, k, v.contiguous()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        return self.out(attend(q, k, v, segments, self.config.window, self.backend).flatten(1))

    def flops(self, length: float) -> float:
        config = self.config
        return 4 * config.width * (config.width + config.key_width + costs.mean_keys(length, config.window))

    def kept_values(self) -> float:
        return 3 * self.config.width + 2 * self.config.key_width

    def new_state(self, rows: int, capacity: int, slack: int) -> "KeysAndValues":
        return KeysAndValues(self, rows, capacity, slack)


@lru_cache(maxsize=16)
def _rotations(config: TransformerConfig, capacity: int, device: torch.device) -> Tensor:
    return rotations(config, torch.arange(capacity, device=device))


class _Plan(NamedTuple):
    """Where a step's keys go, and which slots its queries see."""

    where: tuple[slice | Tensor, slice, int | Tensor]
    rotation: Tensor
    used: int
    mask: Tensor | None
    groups: list[tuple[slice, slice | Tensor]]  # For each call of the kernel: its queries, and their rows.


class KeysAndValues:
    """A row is a ring: its p-th entry lies in slot `p % size`.

    Keys carry their rotation, so their order does not matter, and a window needs only that many slots however
    ragged the rows are. `slack` more slots allow that many positions to be taken back, or added at once.
    """

    def __init__(self, layer: Attention, rows: int, capacity: int, slack: int) -> None:
        config, like = layer.config, layer.attention_norm.weight
        self.layer, self.device = layer, like.device
        self.window = min(config.window or capacity, capacity)
        self.size = min(self.window + slack, capacity)
        self.keys, self.values = like.new_zeros(2, rows, config.key_heads, self.size, config.head_width)
        self.rotations = _rotations(config, capacity, self.device)

    def fill(self, row: int, x: Tensor, segments: Segments) -> Tensor:
        q, k, v = self.layer.queries_keys_values(x, self.layer.rotation(segments))
        slots = torch.arange(max(len(x) - self.size, 0), len(x), device=self.device) % self.size
        for kept, new in ((self.keys, k), (self.values, v)):
            kept[row, :, slots] = new[-self.size :].transpose(0, 1)
        return self.layer.attend(q, k, v, segments)

    def extend(self, x: Tensor, step: Step) -> Tensor:
        if _Plan not in step.derived:
            step.derived[_Plan] = self._plan(step)
        where, rotation, used, mask, groups = step.derived[_Plan]
        q, self.keys[where], self.values[where] = self.layer.queries_keys_values(x, rotation)
        queries = q.unflatten(0, (-1, step.count)).transpose(1, 2)
        parts = [
            F.scaled_dot_product_attention(
                queries[among],
                self.keys[held, :, :used],
                self.values[held, :, :used],
                None if mask is None else mask[among],
                enable_gqa=True,
            )
            for among, held in groups
        ]
        attended = parts[0] if len(parts) == 1 else torch.cat(parts)
        return self.layer.out(attended.transpose(1, 2).reshape(len(x), -1))

    def _plan(self, step: Step) -> _Plan:
        rows, starts, count = step.rows, step.lengths, step.count
        used = min(max(starts) + count, self.size)
        adjacent = rows[-1] - rows[0] + 1 == len(rows)
        which = slice(rows[0], rows[-1] + 1) if adjacent else self._tensor(rows)
        groups = [(slice(None), which)]
        if not adjacent and self.device.type == "cpu":
            # Gathering the rows would copy all their keys, which costs a CPU more than a call for each.
            groups = [(slice(index, index + 1), slice(row, row + 1)) for index, row in enumerate(rows)]
        in_step = count == 1 and step.positions is None and adjacent and min(starts) == max(starts)
        if in_step and used <= self.window:
            return _Plan(
                (which, slice(None), starts[0] % self.size), self.rotations[starts[0]], used, None, groups
            )
        entries = self._tensor([range(start, start + count) for start in starts])
        within = entries if step.positions is None else self._tensor(step.positions)
        where = (self._tensor(rows).repeat_interleave(count), slice(None), entries.flatten() % self.size)
        return _Plan(where, self.rotations[within.flatten()], used, self._mask(entries, within, used), groups)

    def _mask(self, entries: Tensor, positions: Tensor, used: int) -> Tensor:
        """[rows, 1, count, used], to be added to the scores."""
        newest = entries[:, -1:]
        held = newest - (newest - torch.arange(used, device=self.device)) % self.size
        age = entries[:, :, None] - held[:, None, :]
        visible = (age >= 0) & (age <= positions.clamp(max=self.window - 1)[:, :, None])
        return torch.where(visible, 0.0, -torch.inf)[:, None].to(self.keys.dtype)

    def _tensor(self, values: object) -> Tensor:
        return torch.tensor(values, device=self.device)
