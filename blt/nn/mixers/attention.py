"""Llama's self-attention as a mixer, and the keys and values that it keeps in generation."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from blt.batch import Segments
from blt.nn import costs
from blt.nn.attention import Backend, attend
from blt.nn.config import TransformerConfig
from blt.nn.forks import Forks
from blt.nn.fused import rms_norm
from blt.nn.layers import Bias, RMSNorm, linear
from blt.nn.mixers.base import Mixer
from blt.nn.rope import rotate, rotations
from blt.nn.stepping import Array, Placement, Places, Room


class Attention(Mixer):
    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.backend: Backend = "auto"
        self.qkv = linear(config.width, config.query_width + 2 * config.key_width, layer)
        self.qkv_bias = Bias(self.qkv.out_features) if config.qkv_bias else None
        if config.qk_gain:
            self.query_gain, self.key_gain = (RMSNorm(config.head_width, config.norm_eps) for _ in range(2))
        self.out = linear(config.query_width, config.width, layer, config.zero_start)

    def mix(self, x: Tensor, segments: Segments) -> Tensor:
        return self.attend(*self.queries_keys_values(x, self.rotation(segments)), segments)

    def mix_forks(self, x: Tensor, forks: Forks) -> Tensor:
        made_of, segments, own = forks.spread(self.config.window)
        q, k, v = (
            each.index_select(0, made_of) for each in self.queries_keys_values(x, self.rotation(forks))
        )
        return self.out(
            attend(q, k, v, segments, self.config.window, self.backend).index_select(0, own).flatten(1)
        )

    def rotation(self, segments: Segments) -> Tensor:
        if torch.compiler.is_compiling():
            # The look-up becomes part of each kernel, which then reads one short table and not a row for each position.
            places = torch.arange(segments.longest, device=segments.positions.device)
            return rotations(self.config, places)[segments.positions]
        key = (self.config.head_width, self.config.rope_theta, self.config.rope_scaling)
        return segments.derive(key, lambda: rotations(self.config, segments.positions))

    def queries_keys_values(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """[n, width] to three of [n, heads, head_width]."""
        heads, key_heads = self.config.heads, self.config.key_heads
        qkv = self.qkv(x) if self.qkv_bias is None else self.qkv_bias(self.qkv(x))
        q, k, v = qkv.unflatten(1, (heads + 2 * key_heads, -1)).split_with_sizes(
            [heads, key_heads, key_heads], 1
        )
        if self.config.qk_gain:
            q, k = self.query_gain(q), self.key_gain(k)
        elif self.config.qk_norm:
            q, k = (rms_norm(each, each.new_ones(each.shape[-1]), self.config.norm_eps) for each in (q, k))
        q, k = (rotate(each, rotation, self.config.rope_halves) for each in (q, k))
        # As a view, v keeps the unrotated queries and keys alive. A compiled pass on a GPU has the memory to spare.
        return q, k, v if v.is_cuda and torch.compiler.is_compiling() else v.contiguous()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, segments: Segments) -> Tensor:
        return self.out(attend(q, k, v, segments, self.config.window, self.backend).flatten(1))

    def flops(self, length: float) -> float:
        config = self.config
        keys = costs.mean_keys(length, config.window)
        return 4 * config.width * (config.query_width + config.key_width) + 4 * config.query_width * keys

    def kept_values(self) -> float:
        return self.config.width + 2 * self.config.query_width + 2 * self.config.key_width

    def state_for(self, room: Room) -> "KeysAndValues":
        return KeysAndValues(self, room)


@lru_cache(maxsize=16)
def _rotations(config: TransformerConfig, entries: int, device: torch.device) -> Tensor:
    return rotations(config, torch.arange(entries, device=device))


class KeysAndValues:
    """Keys carry their rotation, so their order in a ring does not matter."""

    def __init__(self, layer: Attention, room: Room) -> None:
        config, like = layer.config, layer.attention_norm.weight
        self.layer, self.size = layer, room.ring(config.window)
        self.window = min(config.window or self.size, self.size)
        self.keys, self.values = (
            like.new_zeros(room.rows, config.key_heads, self.size, config.head_width) for _ in range(2)
        )
        self.slots = torch.arange(self.size, device=like.device)
        self.rotations = _rotations(config, room.entries, like.device)

    def fill(self, x: Tensor, segments: Segments, placement: Placement) -> Tensor:
        q, k, v = self.layer.queries_keys_values(x, self.layer.rotation(segments))
        placement.store(self.keys.transpose(1, 2), k)
        placement.store(self.values.transpose(1, 2), v)
        return self.layer.attend(q, k, v, segments)

    def sight(self, at: Places, slots: Array) -> tuple[Array, int, Array | None]:
        """Each position's slot, the slots in use, and [n, 1, 1, used]: those of them that it must not see."""
        used, hidden = min(at.used, self.size), None
        if min(at.least + 1, self.window) < used:
            age = (at.entries[:, None] - slots[:used]) % self.size
            hidden = ((age > at.positions[:, None]) | (age >= self.window))[:, None, None]
        return at.entries % self.size, used, hidden

    def step(self, x: Tensor, at: Places, shared: dict[str, Any]) -> Tensor:
        if "attention" not in shared:
            shared["attention"] = *self.sight(at, self.slots), self.rotations[at.positions]
        slot, used, hidden, rotation = shared["attention"]
        q, k, v = self.layer.queries_keys_values(x, rotation)
        self.keys[at.rows, :, slot], self.values[at.rows, :, slot] = k, v
        # With one query, the fused kernels leave most of a GPU idle.
        scores = (q * q.shape[-1] ** -0.5).unflatten(1, (k.shape[1], -1)) @ self.keys[at.held, :, :used].mT
        if hidden is not None:
            scores.masked_fill_(hidden, -torch.inf)
        return self.layer.out((scores.softmax(-1) @ self.values[at.held, :, :used]).flatten(1))
