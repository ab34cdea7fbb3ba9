"""The layers for one position of one sequence, in NumPy.

Generating from a small model on a CPU is bound by the cost of a call, which in NumPy is a tenth of
torch's. The arrays are views of the model's weights and of its cache, so nothing is copied.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from blt.nn.cache import StackCache
from blt.nn.cross_attention import CrossAttention
from blt.nn.hash_embedding import HashEmbedding, hash_coefficients
from blt.nn.layers import Linear, RMSNorm, is_stock
from blt.nn.mixers.attention import KeysAndValues

Array = np.ndarray
# In wider layers the products dominate, and torch shares those among its threads.
_WIDEST = 384


def numpy_can_step(module: nn.Module, cache: StackCache) -> bool:
    """Whether the classes here restate all of `module`, whose stack `cache` serves, and are faster."""
    weight = next(module.parameters())
    return (
        weight.is_cpu
        and weight.dtype == torch.float32
        and all(type(each.data) is torch.Tensor for each in module.parameters())  # None is sharded.
        and all(is_stock(each) for child in module.children() for each in child.modules())
        and all(
            isinstance(state, KeysAndValues) and mixer.config.width <= _WIDEST
            for mixer, state in cache.states.items()
        )
    )


def _view(tensor: Tensor) -> Array:
    return tensor.detach().numpy()


class NormedLinear:
    def __init__(self, norm: RMSNorm, linear: Linear) -> None:
        self.gain, self.eps, self.matrix = _view(norm.weight), norm.eps, _view(linear.weight)

    def __call__(self, x: Array) -> Array:
        out: Array = self.matrix.dot(x * self.gain)
        out *= (float(x.dot(x)) / len(x) + self.eps) ** -0.5
        return out


def _weighted(scores: Array, values: Array) -> Array:
    """The softmax of [heads, queries, n] scores, which it overwrites, times [heads, n, head_width]."""
    scores -= np.maximum.reduce(scores, 2, keepdims=True)
    np.exp(scores, out=scores)
    out: Array = scores @ values
    out /= np.add.reduce(scores, 2, keepdims=True)
    return out.ravel()


class LayerStep:
    def __init__(self, state: KeysAndValues) -> None:
        block = state.layer
        self.qk_norm_eps = block.config.norm_eps if block.config.qk_norm else None
        self.qkv = NormedLinear(block.attention_norm, block.qkv)
        self.gate_up = NormedLinear(block.ffn_norm, block.gate_up)
        self.out, self.down = _view(block.out.weight), _view(block.down.weight)
        self.keys, self.values, self.heads = _view(state.keys), _view(state.values), block.config.heads

    def __call__(
        self, x: Array, rotation: Array, row: int, slot: int, used: int, hidden: Array | None
    ) -> Array:
        """Keeps its key and value in `slot`, and attends to the `used` first slots but the `hidden` ones."""
        keys, values = self.keys[row, :, :used], self.values[row, :, :used]
        key_heads, _, head_width = keys.shape
        qkv = self.qkv(x).reshape(-1, head_width)
        if self.qk_norm_eps is not None:
            qk = qkv[:-key_heads]
            qk *= (np.add.reduce(qk * qk, 1, keepdims=True) / head_width + self.qk_norm_eps) ** -0.5
        pairs = qkv[:-key_heads].view(np.complex64)
        pairs *= rotation
        keys[:, slot], values[:, slot] = qkv[self.heads : -key_heads], qkv[-key_heads:]
        scores = (qkv[: self.heads].reshape(key_heads, -1, head_width) * head_width**-0.5) @ keys.mT
        if hidden is not None:
            scores[..., hidden] = -np.inf
        x = x + self.out.dot(_weighted(scores, values))
        gate_up = self.gate_up(x)
        half = gate_up[: len(gate_up) // 2] * 0.5
        # SiLU by tanh, since exp could overflow.
        out: Array = x + self.down.dot((np.tanh(half) * half + half) * gate_up[len(half) :])
        return out


class StackStep:
    def __init__(self, cache: StackCache) -> None:
        states = [state for state in cache.states.values() if isinstance(state, KeysAndValues)]
        self.layers = [LayerStep(state) for state in states]
        self.lengths, self.size, self.window = cache.lengths, states[0].size, states[0].window
        self.rotations = torch.view_as_complex(states[0].rotations).numpy()

    def advance(self, row: int, position: int | None = None) -> tuple[Any, ...]:
        """Make room for one more position of the row. Returns each layer's arguments after `x`."""
        entry = self.lengths[row]
        self.lengths[row] += 1
        position = entry if position is None else position
        slot, used, visible = entry % self.size, min(entry + 1, self.size), min(position + 1, self.window)
        hidden = (slot - np.arange(used)) % self.size >= visible if visible < used else None
        return self.rotations[position], row, slot, used, hidden

    def __call__(self, x: Array, row: int, position: int | None = None) -> list[Array]:
        """Each layer's output for one more position of the row."""
        place = self.advance(row, position)
        return [x := layer(x, *place) for layer in self.layers]


class CrossStep:
    """`BytesReadPatches`."""

    def __init__(self, layer: CrossAttention) -> None:
        self.q, self.out = NormedLinear(layer.query_norm, layer.q), _view(layer.out.weight)
        self.kv = NormedLinear(layer.key_norm, layer.kv)
        self.heads, self.scale, self.residual_scale = layer.heads, layer.scale, layer.residual_scale

    def keys_and_values(self, patch: Array) -> Array:
        """[k · width] to [k, 2, heads, head_width]."""
        parts = patch.reshape(-1, len(self.out))
        return np.array([self.kv(part) for part in parts]).reshape(len(parts), 2, self.heads, -1)

    def __call__(self, x: Array, memory: Array) -> Array:
        """`memory` is one patch's [k, 2, heads, head_width]."""
        scores = (self.q(x).reshape(self.heads, 1, -1) * self.scale) @ memory[:, 0].transpose(1, 2, 0)
        out: Array = self.out.dot(_weighted(scores, memory[:, 1].transpose(1, 0, 2)))
        out += x * self.residual_scale
        return out


class EmbeddingStep:
    def __init__(self, embedding: HashEmbedding) -> None:
        config = embedding.config
        self.ids, *self.tables = map(_view, embedding.parameters())
        self.coefficients = _view(hash_coefficients(config, torch.device("cpu")))
        self.rows, self.share = config.rows, 1 / (config.tables + 1) if config.average else 1.0

    def __call__(self, recent: list[int]) -> Array:
        x: Array = self.ids[recent[-1]].copy()
        for table, hashed in zip(self.tables, self.coefficients.dot(recent).tolist(), strict=True):
            x += table[hashed % self.rows]
        x *= self.share
        return x
