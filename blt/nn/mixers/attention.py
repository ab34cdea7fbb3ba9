"""Llama's self-attention as a mixer, with its rotary embeddings and the keys and values that it keeps in generation."""

import math
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from blt.batch import Segments
from blt.compiling import operator
from blt.nn.cache import Array, CacheSize, PrefillRows, StepPositions
from blt.nn.config import TransformerConfig, mean_keys
from blt.nn.kernels.attention import Backend, attend
from blt.nn.kernels.fused import rms_norm
from blt.nn.layers import Bias, RMSNorm, linear
from blt.nn.mixers.base import Mixer
from blt.nn.shared_prefix import SharedPrefixes

# MKL sets up its vector functions at their first call. If two threads make that call at once, one of them now and
# then rounds differently, and a run no longer repeats or resumes bit for bit.
torch.ones(1).exp()


def rotations(config: TransformerConfig, positions: Tensor) -> Tensor:
    """[n, 1, head_width / 2, 2]: each position's cosines and sines."""
    pairs = torch.arange(0, config.head_width, 2, device=positions.device, dtype=torch.float32)
    frequencies = 1.0 / config.rope_theta ** (pairs / config.head_width)
    if scaling := config.rope_scaling:
        kept = torch.zeros_like(frequencies)
        if scaling.original_context:
            turns = scaling.original_context * frequencies / (2 * math.pi)
            low, high = scaling.low_frequency_factor, scaling.high_frequency_factor
            kept = ((turns - low) / (high - low)).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept)
    angles: Tensor = positions[:, None, None] * frequencies
    return _cosines_and_sines(angles)


# Traced, they would be worked out again for each head of each layer, in both passes.
@operator(like=lambda angles: angles.new_empty(*angles.shape, 2))
def _cosines_and_sines(angles: Tensor) -> Tensor:
    return torch.stack([angles.cos(), angles.sin()], dim=-1)


def rotate(x: Tensor, rotation: Tensor, halves: bool = False) -> Tensor:
    """Turn `x`, [n, heads, head_width], by `rotation`. A pair is two neighbours, or one from each of the `halves`."""
    if halves:
        (a, b), (cos, sin) = x.float().chunk(2, dim=-1), rotation.unbind(-1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1).to(x.dtype)
    pairs: Tensor = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():
        # The compiler fuses real arithmetic, and has no complex kernels.
        signs = torch.arange(-1, 2, 2, device=x.device)
        turned = pairs * rotation[..., :1] + pairs.flip(-1) * rotation[..., 1:] * signs
    else:
        turned = torch.view_as_real(torch.view_as_complex(pairs) * torch.view_as_complex(rotation))
    return turned.flatten(-2).to(x.dtype)


class Attention(Mixer):
    layers_in_state = ("qkv", "qkv_bias", "query_gain", "key_gain", "out")
    builds_on_meta = is_causal = is_static = takes_bf16 = True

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

    def mix_shared(self, x: Tensor, shared: SharedPrefixes) -> Tensor:
        made_of, segments, own = shared.spread(self.config.window)
        q, k, v = (
            each.index_select(0, made_of) for each in self.queries_keys_values(x, self.rotation(shared))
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
        keys = mean_keys(length, config.window)
        return 4 * config.width * (config.query_width + config.key_width) + 4 * config.query_width * keys

    def kept_values(self) -> float:
        return self.config.width + 2 * self.config.query_width + 2 * self.config.key_width

    def state_for(self, capacity: CacheSize) -> "KeysAndValues":
        return KeysAndValues(self, capacity)


@lru_cache(maxsize=16)
def _rotations(config: TransformerConfig, entries: int, device: torch.device) -> Tensor:
    return rotations(config, torch.arange(entries, device=device))


class KeysAndValues:
    """Keys carry their rotation, so their order in a ring does not matter."""

    def __init__(self, layer: Attention, capacity: CacheSize) -> None:
        config, like = layer.config, layer.attention_norm.weight
        self.layer, self.size = layer, capacity.ring(config.window)
        self.window = min(config.window or self.size, self.size)
        self.keys, self.values = (
            like.new_zeros(capacity.rows, config.key_heads, self.size, config.head_width) for _ in range(2)
        )
        self.slots = torch.arange(self.size, device=like.device)
        self.rotations = _rotations(config, capacity.entries, like.device)

    def fill(self, x: Tensor, segments: Segments, prefill_rows: PrefillRows) -> Tensor:
        q, k, v = self.layer.queries_keys_values(x, self.layer.rotation(segments))
        prefill_rows.store(self.keys.transpose(1, 2), k)
        prefill_rows.store(self.values.transpose(1, 2), v)
        return self.layer.attend(q, k, v, segments)

    def sight(self, at: StepPositions, slots: Array) -> tuple[Array, int, Array | None]:
        """Each position's slot, the slots in use, and [n, 1, 1, used]: those of them that it must not see."""
        used, hidden = min(at.used, self.size), None
        if min(at.least + 1, self.window) < used:
            age = (at.entries[:, None] - slots[:used]) % self.size
            hidden = ((age > at.positions[:, None]) | (age >= self.window))[:, None, None]
        return at.entries % self.size, used, hidden

    def step(self, x: Tensor, at: StepPositions, shared: dict[str, Any]) -> Tensor:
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
