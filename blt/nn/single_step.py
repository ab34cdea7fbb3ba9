"""The layers for one position of one sequence, in NumPy.

Generating from a small model on a CPU is bound by the cost of a call, which in NumPy is a tenth of
torch's. The arrays are views of the model's weights and of its cache, so nothing is copied.
"""

import numpy as np
import torch
from torch import Tensor

from blt.nn.cross_attention import CrossAttention
from blt.nn.hash_embedding import HashEmbedding, hash_coefficients
from blt.nn.layers import Linear, RMSNorm
from blt.nn.transformer import Block

Array = np.ndarray
# In wider layers the products dominate, and torch shares those among its threads.
_WIDEST = 384


def suits(weight: Tensor, width: int) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and width <= _WIDEST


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


class BlockStep:
    def __init__(self, block: Block, keys: Tensor, values: Tensor) -> None:
        self.qkv = NormedLinear(block.attention_norm, block.qkv)
        self.gate_up = NormedLinear(block.ffn_norm, block.gate_up)
        self.out, self.down = _view(block.out.weight), _view(block.down.weight)
        self.keys, self.values, self.heads = _view(keys), _view(values), block.config.heads

    def __call__(
        self, x: Array, rotation: Array, row: int, slot: int, used: int, hidden: Array | None
    ) -> Array:
        """Keeps its key and value in `slot`, and attends to the `used` first slots but the `hidden` ones."""
        keys, values = self.keys[row, :, :used], self.values[row, :, :used]
        key_heads, _, head_width = keys.shape
        qkv = self.qkv(x).reshape(-1, head_width)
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
