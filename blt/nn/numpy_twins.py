"""The layers again, in NumPy, for steps of generation on a CPU.

Such a step is bound by the cost of a call, which in NumPy is a fraction of torch's. A twin's arrays are views
of the model's weights and of its cache, so nothing is copied. Whatever has no twin is declined.
"""

from collections.abc import Callable
from copy import copy
from functools import lru_cache, singledispatch
from threading import get_ident
from types import FunctionType
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from blt.nn.cache import ArrayBackend, StepPositions
from blt.nn.cross_attention import BytesReadPatches, CrossAttention, PatchesReadBytes
from blt.nn.hash_embedding import HashEmbedding, hash_coefficients, recalled_by_the_last
from blt.nn.int8 import MOST_ROWS_IN_PLACE, Int8Linear, Int8Table
from blt.nn.kernels.by_patch import max_by_patch, mean_by_patch, same_for_each_patch
from blt.nn.layers import Embedding, Linear, RMSNorm, TiedHead
from blt.nn.mixers.attention import KeysAndValues
from blt.nn.mixers.base import Mixer
from blt.nn.mixers.convolution import ConvolutionState
from blt.nn.processor import is_amd_cpu

T = TypeVar("T")
Array = np.ndarray
# From this many products on, torch's threads make up for its calls.
_LARGE = 2**18


class NoTwin(Exception):
    """Some part has no twin."""


class NumpyBackend(ArrayBackend):
    xp = np

    def twin(self, part: T) -> T:
        if isinstance(part, nn.Module):
            for weight in part.parameters():
                _twin(weight)
        return cast(T, _twin(part))

    def of(self, values: Array) -> Array:
        return values

    def read(self, values: Array) -> Array:
        return values


@singledispatch
def _twin(part: object) -> Any:
    raise NoTwin


@_twin.register
def _(tensor: Tensor) -> Array:
    is_sharded = type(tensor.data) is not Tensor
    if is_sharded or not tensor.is_cpu or tensor.dtype in (torch.bfloat16, torch.float16):
        raise NoTwin
    return tensor.detach().numpy()


@_twin.register
def _(module: nn.Module) -> Any:
    """A module that only connects its layers runs its own code, on their twins."""
    if isinstance(module, nn.ModuleList):
        return [*map(_twin, module)]
    if not getattr(module, "runs_on_numpy", False):
        raise NoTwin
    twin = copy(module)
    layers = {name: getattr(module, name, None) for name in getattr(module, "layers_in_steps", ())}
    vars(twin).update({name: _twin(layer) for name, layer in layers.items() if layer is not None})
    return twin


@_twin.register(Embedding)
class _Embedding:
    def __init__(self, layer: Embedding) -> None:
        self.weight: Array = _twin(layer.weight)

    def __call__(self, ids: Array) -> Array:
        return self.weight.take(ids, 0)


@_twin.register
def _(layer: Linear | TiedHead) -> Callable[[Array], Array]:
    if getattr(layer, "bias", None) is not None:
        raise NoTwin
    (outputs, inputs), matrix = layer.weight.shape, _twin(layer.weight).T
    # BLAS may leave a thin product to one thread, which gets half of the memory's rate. So each takes a block of rows.
    blocks = layer.weight.detach().view(_divisor(outputs, torch.get_num_threads()), -1, inputs)
    most, count, transposed = _LARGE // matrix.size, len(blocks), blocks.mT
    # MKL has other kernels for AMD. Each order is about twice as fast on its own side.
    weights_first = is_amd_cpu()

    def product(x: Array) -> Any:
        if len(x) < most:
            return x.dot(matrix)
        if weights_first:
            by_row = blocks.bmm(torch.from_numpy(x.T).expand(count, -1, -1)).numpy().transpose(2, 0, 1)
        else:
            by_row = torch.from_numpy(x).expand(count, -1, -1).bmm(transposed).numpy().transpose(1, 0, 2)
        return np.ascontiguousarray(by_row).reshape(-1, outputs)

    return product


@_twin.register
def _(table: Int8Table) -> Callable[[Array], Array]:
    packed, width = _twin(table.packed), table.embedding_dim

    def look_up(ids: Array) -> Any:
        rows = packed.take(ids, 0)
        ending = rows[..., width:].view(np.float32)
        return rows[..., :width] * ending[..., :1] + ending[..., 1:]

    return look_up


@_twin.register
def _(layer: Int8Linear) -> Callable[[Array], Array]:
    blocks, outputs, gains = layer.blocks, layer.out_features, _twin(layer.gains)[None]
    of_one = layer.sums_for(1)

    def product(x: Array) -> Any:
        if (rows := len(x)) == 1:
            place, repeated = _repeated_input(get_ident(), blocks, x.size)
            place[:] = x
            return of_one(repeated).numpy().reshape(1, -1)[:, :outputs] * gains
        if rows > MOST_ROWS_IN_PLACE:
            return layer(torch.from_numpy(x)).numpy()
        out = layer.sums_for(rows)(torch.from_numpy(x[None].repeat(blocks, 0).ravel())).numpy()
        return out.reshape(blocks, rows, -1).swapaxes(0, 1).reshape(rows, -1)[:, :outputs] * gains

    return product


@lru_cache(maxsize=64)
def _repeated_input(thread: int, blocks: int, width: int) -> tuple[Array, Tensor]:
    """Two views of it. Layers of one shape share it, so it stays in the processor's cache."""
    values = np.empty((blocks, width), np.float32)
    return values, torch.from_numpy(values.ravel())


def _divisor(number: int, most: int) -> int:
    return next(each for each in range(most, 0, -1) if number % each == 0)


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
    if not layer.has_feed_forward:
        raise NoTwin
    norm, ffn_norm, gate_up, down = map(
        _twin, (layer.attention_norm, layer.ffn_norm, layer.gate_up, layer.down)
    )
    activation = {"swiglu": _swiglu, "relu2": _relu2}[layer.config.activation]

    def forward(x: Array, context: Callable[[Mixer, Array], Array]) -> Any:
        x = x + context(layer, norm(x))
        return x + down(activation(gate_up(ffn_norm(x))))

    return forward


def _relu2(up: Array) -> Any:
    return np.maximum(up, 0) ** 2


def _swiglu(both: Array) -> Any:
    half = both[:, : (hidden := both.shape[1] // 2)] * 0.5
    return (np.tanh(half) * half + half) * both[:, hidden:]  # SiLU by tanh, since exp could overflow.


@_twin.register
def _(state: ConvolutionState) -> ConvolutionState:
    twin, recent = copy(state), copy(state.recent)
    recent.kept, recent.ages, recent.kernel = map(_twin, (recent.kept, recent.ages, recent.kernel))
    twin.gates_and_value, twin.out, twin.recent = _twin(state.gates_and_value), _twin(state.out), recent
    return twin


@_twin.register(KeysAndValues)
class _KeysAndValues:
    def __init__(self, state: KeysAndValues) -> None:
        self.state, self.config = state, state.layer.config
        self.qkv, self.out = _twin(state.layer.qkv), _twin(state.layer.out)
        self.bias = None if state.layer.qkv_bias is None else _twin(state.layer.qkv_bias.weight)
        self.gains = (
            [_twin(state.layer.query_gain), _twin(state.layer.key_gain)] if self.config.qk_gain else []
        )
        self.keys, self.values, self.slots = map(_twin, (state.keys, state.values, state.slots))
        self.rotations = _twin(torch.view_as_complex(state.rotations))

    def step(self, x: Array, at: StepPositions, shared: dict[str, Any]) -> Any:
        if "attention" not in shared:
            slot, used, hidden = self.state.sight(at, self.slots)
            mask = None if hidden is None else np.where(hidden, np.float32(-np.inf), np.float32(0))
            # Plain numbers index several times as fast as arrays.
            rows, slot = (at.rows[0], slot[0]) if len(x) == 1 else (at.rows, slot)
            shared["attention"] = (rows, slice(None), slot), used, mask, self.rotations.take(at.positions, 0)
        place, used, mask, rotation = shared["attention"]
        _, key_heads, _, head_width = self.keys.shape
        qkv = (self.qkv(x) if self.bias is None else self.qkv(x) + self.bias).reshape(len(x), -1, head_width)
        qk = qkv[:, :-key_heads]
        if self.gains:
            for gain, part in zip(self.gains, (qk[:, :-key_heads], qk[:, -key_heads:]), strict=True):
                part[:] = gain(part)
        elif self.config.qk_norm:
            qk[:] = _normalised(qk, self.config.norm_eps)
        if self.config.rope_halves:
            a, b = qk[..., : head_width // 2], qk[..., head_width // 2 :]
            pairs = (a + 1j * b) * rotation
            a[:], b[:] = pairs.real, pairs.imag
        else:
            pairs = qk.view(np.complex64)
            pairs *= rotation
        self.keys[place], self.values[place] = qk[:, -key_heads:], qkv[:, -key_heads:]
        queries = qk[:, :-key_heads].reshape(len(x), key_heads, -1, head_width) * head_width**-0.5
        scores = queries @ self.keys[at.held, :, :used].mT
        if mask is not None:
            scores += mask
        return self.out(_weighted(scores, self.values[at.held, :, :used]))


def _starts(own: Array, patches: int) -> Array:
    """In a step, each patch has positions, and they stand together."""
    return own.searchsorted(np.arange(patches))


@_twin.register
def _(function: FunctionType) -> Callable[[Array, Array, int], Any]:
    def mean(x: Array, own: Array, patches: int) -> Any:
        return np.add.reduceat(x, _starts(own, patches)) / np.bincount(own)[:, None].astype(x.dtype)

    twins: dict[object, Callable[[Array, Array, int], Any]] = {
        max_by_patch: lambda x, own, patches: np.maximum.reduceat(x, _starts(own, patches)),
        mean_by_patch: mean,
        same_for_each_patch: lambda x, own, patches: np.broadcast_to(x, (patches, len(x))),
    }
    if function not in twins:
        raise NoTwin
    return twins[function]


class _CrossAttention:
    def __init__(self, layer: CrossAttention) -> None:
        self.query_norm, self.key_norm = _twin(layer.query_norm), _twin(layer.key_norm)
        self.q, self.kv, self.out = map(_twin, (layer.q, layer.kv, layer.out))
        self.width, self.heads = layer.q.in_features, layer.heads
        self.scale, self.residual_scale = layer.scale, layer.residual_scale


@_twin.register(PatchesReadBytes)
class _PatchesReadBytes(_CrossAttention):
    def __call__(self, x: Array, byte_states: Array, own: Array) -> Any:
        starts = _starts(own, len(x))
        queries = self.q(self.query_norm(x.reshape(-1, self.width))).reshape(*x.shape[:2], self.heads, -1)
        both = self.kv(self.key_norm(byte_states)).reshape(len(own), 2, 1, self.heads, -1)
        scores = np.vecdot(queries[own], both[:, 0])[..., None] * self.scale
        weights = np.exp(scores - np.maximum.reduceat(scores, starts)[own])
        attended = np.add.reduceat(weights * both[:, 1], starts) / np.add.reduceat(weights, starts)
        return self.out(attended.reshape(-1, self.width)).reshape(x.shape) + x * self.residual_scale


@_twin.register(BytesReadPatches)
class _BytesReadPatches(_CrossAttention):
    def for_bytes(self, patches: Array) -> Any:
        patch_values = self.kv(self.key_norm(patches.reshape(-1, self.width)))
        return patch_values.reshape(len(patches), -1, 2, self.heads, self.width // self.heads)

    def __call__(self, x: Array, patch_values: Array, read: None) -> Any:
        keys, values = patch_values.transpose(2, 0, 3, 1, 4)
        queries = self.q(self.query_norm(x)).reshape(len(x), self.heads, 1, -1) * self.scale
        return self.out(_weighted(queries @ keys.mT, values)) + x * self.residual_scale


@_twin.register
def _(embedding: HashEmbedding) -> Callable[[Array], Array]:
    config, ids, tables = embedding.config, _twin(embedding.ids), _twin(embedding.hash_tables)
    coefficients = _twin(hash_coefficients(config, torch.device("cpu")))
    recall = _twin(embedding.recall.table) if embedding.recall else None
    starts = embedding.ids.num_embeddings * np.arange(len(config.recall))

    def forward(recent: Array) -> Any:
        x = ids(recent[:, -1])
        if recall:
            x += recall(starts + recalled_by_the_last(recent, config.recall, np)).sum(1)
        hashes = coefficients.dot(recent[:, -config.longest :].T) % config.rows
        for table, rows in zip(tables, hashes, strict=True):
            x += table(rows)
        return x / (config.tables + 1) if config.average else x

    return forward
