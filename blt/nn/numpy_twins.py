"""The layers again, in NumPy, for steps of generation on a CPU.

Such a step is bound by the cost of a call, which in NumPy is a fraction of torch's. A twin's arrays are views
of the model's weights and of its cache, so nothing is copied. Whatever has no twin is declined.
"""

from collections.abc import Callable
from copy import copy
from functools import singledispatch
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from blt.nn.cross_attention import BytesReadPatches
from blt.nn.hash_embedding import HashEmbedding, hash_coefficients
from blt.nn.layers import Embedding, Linear, RMSNorm, is_stock
from blt.nn.mixers.attention import Attention, KeysAndValues
from blt.nn.mixers.base import Mixer
from blt.nn.stepping import Arrays, Places

T = TypeVar("T")
Array = np.ndarray
# From this many products on, torch's threads make up for its calls.
_LARGE = 2**18


class Declined(Exception):
    """Some part has no twin."""


class NumpyArrays(Arrays):
    xp = np

    def twin(self, part: T) -> T:
        if isinstance(part, nn.Module):
            for weight in part.parameters():
                _twin(weight)
            if not all(map(is_stock, part.modules())):
                raise Declined
        return cast(T, _twin(part))

    def through_torch(self, function: Callable[..., Tensor]) -> Callable[..., Array]:
        return lambda *arguments: function(
            *(torch.from_numpy(each) if isinstance(each, np.ndarray) else each for each in arguments)
        ).numpy()

    def of(self, values: Array) -> Array:
        return values

    def read(self, values: Array) -> Array:
        return values


@singledispatch
def _twin(part: object) -> Any:
    raise Declined


@_twin.register
def _(tensor: Tensor) -> Array:
    is_sharded = type(tensor.data) is not Tensor
    if is_sharded or not tensor.is_cpu or tensor.dtype in (torch.bfloat16, torch.float16):
        raise Declined
    return tensor.detach().numpy()


@_twin.register
def _(module: nn.Module) -> Any:
    """A module that only connects its layers runs its own code, on their twins."""
    if isinstance(module, nn.ModuleList):
        return [*map(_twin, module)]
    if (names := getattr(module, "layers_in_steps", None)) is None:
        raise Declined
    twin = copy(module)
    vars(twin).update({name: _twin(getattr(module, name)) for name in names})
    return twin


@_twin.register
def _(layer: Embedding) -> Callable[[Array], Array]:
    return cast(Array, _twin(layer.weight)).__getitem__


@_twin.register
def _(layer: Linear) -> Callable[[Array], Array]:
    weight, matrix = layer.weight.detach().T, _twin(layer.weight).T
    most = _LARGE // matrix.size

    def product(x: Array) -> Any:
        return x.dot(matrix) if len(x) < most else torch.from_numpy(x).mm(weight).numpy()

    return product


def _normalised(x: Array, eps: float) -> Any:
    if x.size == (width := x.shape[-1]):
        return x * (float(np.vdot(x, x)) / width + eps) ** -0.5
    return x * ((np.vecdot(x, x) / width + eps) ** -0.5)[..., None]


@_twin.register
def _(norm: RMSNorm) -> Callable[[Array], Array]:
    gain, eps = _twin(norm.weight), norm.eps
    return lambda x: _normalised(x, eps) * gain


def _weighted(scores: Array, values: Array) -> Array:
    """The softmax of [n, heads, queries, keys] scores, which it overwrites, times the values. Gives [n, width]."""
    scores -= np.maximum.reduce(scores, 3, keepdims=True)
    np.exp(scores, out=scores)
    out: Array = scores @ values
    out /= np.add.reduce(scores, 3, keepdims=True)
    return out.reshape(len(out), -1)


@_twin.register
def _(layer: Mixer) -> Callable[..., Array]:
    if type(layer) is not Attention:
        raise Declined
    norm, ffn_norm, gate_up, down = map(
        _twin, (layer.attention_norm, layer.ffn_norm, layer.gate_up, layer.down)
    )
    hidden = layer.config.hidden_width

    def forward(x: Array, span: Callable[[Mixer, Array], Array]) -> Any:
        x = x + span(layer, norm(x))
        both = gate_up(ffn_norm(x))
        half = both[:, :hidden] * 0.5
        # SiLU by tanh, since exp could overflow.
        return x + down((np.tanh(half) * half + half) * both[:, hidden:])

    return forward


@_twin.register(KeysAndValues)
class _KeysAndValues:
    def __init__(self, state: KeysAndValues) -> None:
        self.state, self.config = state, state.layer.config
        self.qkv, self.out = _twin(state.layer.qkv), _twin(state.layer.out)
        self.keys, self.values, self.slots = map(_twin, (state.keys, state.values, state.slots))
        self.rotations = _twin(torch.view_as_complex(state.rotations))

    def step(self, x: Array, at: Places, shared: dict[str, Any]) -> Any:
        if "attention" not in shared:
            slot, used, hidden = self.state.sight(at, self.slots)
            mask = None if hidden is None else np.where(hidden, np.float32(-np.inf), np.float32(0))
            shared["attention"] = slot, used, mask, self.rotations[at.positions]
        slot, used, mask, rotation = shared["attention"]
        _, key_heads, _, head_width = self.keys.shape
        qkv = self.qkv(x).reshape(len(x), -1, head_width)
        qk = qkv[:, :-key_heads]
        if self.config.qk_norm:
            qk[:] = _normalised(qk, self.config.norm_eps)
        pairs = qk.view(np.complex64)
        pairs *= rotation
        self.keys[at.rows, :, slot], self.values[at.rows, :, slot] = qk[:, -key_heads:], qkv[:, -key_heads:]
        queries = qk[:, :-key_heads].reshape(len(x), key_heads, -1, head_width) * head_width**-0.5
        scores = queries @ self.keys[at.held, :, :used].mT
        if mask is not None:
            scores += mask
        return self.out(_weighted(scores, self.values[at.held, :, :used]))


@_twin.register(BytesReadPatches)
class _BytesReadPatches:
    def __init__(self, layer: BytesReadPatches) -> None:
        self.query_norm, self.key_norm = _twin(layer.query_norm), _twin(layer.key_norm)
        self.q, self.kv, self.out = map(_twin, (layer.q, layer.kv, layer.out))
        self.width, self.heads = layer.q.in_features, layer.heads
        self.scale, self.residual_scale = layer.scale, layer.residual_scale

    def offer(self, patches: Array) -> Any:
        offered = self.kv(self.key_norm(patches.reshape(-1, self.width)))
        return offered.reshape(len(patches), -1, 2, self.heads, self.width // self.heads)

    def __call__(self, x: Array, offered: Array, read: None) -> Any:
        keys, values = offered.transpose(2, 0, 3, 1, 4)
        queries = self.q(self.query_norm(x)).reshape(len(x), self.heads, 1, -1) * self.scale
        return self.out(_weighted(queries @ keys.mT, values)) + x * self.residual_scale


@_twin.register
def _(embedding: HashEmbedding) -> Callable[[Array], Array]:
    config, (ids, *tables) = embedding.config, map(_twin, embedding.parameters())
    coefficients = _twin(hash_coefficients(config, torch.device("cpu")))

    def forward(recent: Array) -> Any:
        x = ids.take(recent[:, -1], 0)
        for table, rows in zip(tables, coefficients.dot(recent.T) % config.rows, strict=True):
            x += table.take(rows, 0)
        return x / (config.tables + 1) if config.average else x

    return forward
