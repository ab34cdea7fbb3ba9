"""Attention between bytes and patches, at a cost linear in bytes.

Each byte belongs to one patch and reads one patch, so neither direction needs a mask.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.nn.kernels.by_patch import dots, max_by_patch, mixed, pooled, sum_by_patch
from blt.nn.kernels.fused import added_to
from blt.nn.layers import Layer, RMSNorm, TensorModule, linear

_LAYERS = ("query_norm", "key_norm", "q", "kv", "out")


class CrossAttention(Layer):
    """The weights of either direction. The result is `residual_scale · x + attention`."""

    def __init__(self, width: int, heads: int, eps: float, residual_scale: float, layer: int) -> None:
        super().__init__()
        self.heads, self.residual_scale = heads, residual_scale
        self.scale: float = (width // heads) ** -0.5
        self.query_norm = RMSNorm(width, eps)
        self.key_norm = RMSNorm(width, eps)
        self.q = linear(width, width, layer)
        self.kv = linear(width, 2 * width, layer)
        self.out = linear(width, width, layer)

    def queries(self, x: Tensor) -> Tensor:
        """[…, width] to […, heads, head_width]."""
        return torch.unflatten(self.q(self.query_norm(x)), -1, (self.heads, -1))

    def keys_and_values(self, x: Tensor) -> Tensor:
        """[…, width] to […, 2, heads, head_width]."""
        return torch.unflatten(self.kv(self.key_norm(x)), -1, (2, self.heads, -1))

    def add_to(self, x: Tensor, attended: Tensor) -> Tensor:
        return added_to(
            x if self.residual_scale == 1 else x * self.residual_scale, self.out(attended.flatten(-2))
        )


class PatchesReadBytes(CrossAttention):
    """The encoder's direction: a softmax within each patch's run of bytes."""

    layers_in_steps = _LAYERS

    def forward(self, patch_states: Tensor, byte_states: Tensor, own: Tensor) -> Tensor:
        """[patches, k, width], [n, width] and each byte's patch, to [patches, k, width]."""
        patches = patch_states.shape[0]
        keys, values = self.keys_and_values(byte_states).unbind(1)
        scores = dots(keys, self.queries(patch_states), own) * self.scale
        weights = (scores - max_by_patch(scores.detach(), own, patches).index_select(0, own)).exp()
        weights = weights / sum_by_patch(weights, own, patches).index_select(0, own)
        return self.add_to(patch_states, pooled(weights, values, own, patches))


class BytesReadPatches(CrossAttention):
    """The decoder's direction: each byte weighs the k keys of one patch."""

    layers_in_steps = _LAYERS

    def for_bytes(self, patch_states: Tensor) -> Tensor:
        """[patches, k · width] to the [patches, k, 2, heads, head_width] keys and values that bytes read."""
        return self.keys_and_values(patch_states.unflatten(1, (-1, self.q.in_features)))

    def forward(self, byte_states: Tensor, patch_values: Tensor, read: Tensor | None) -> Tensor:
        """`read` is each byte's row of `patch_values`, or None if that has one row per byte."""
        queries, (keys, values) = self.queries(byte_states), patch_values.unbind(2)
        if read is None:
            weights = ((queries[:, None] * keys).sum(-1) * self.scale).softmax(1).to(values.dtype)
            return self.add_to(byte_states, (weights[..., None] * values).sum(1))
        weights = (_scores(queries, keys, read) * self.scale).softmax(1)
        return self.add_to(byte_states, mixed(weights, values, read))


def _scores(queries: Tensor, keys: Tensor, read: Tensor) -> Tensor:
    if keys.shape[1] == 1:
        return dots(queries, keys, read)
    # A softmax ignores what its scores share, so each is taken less the first. That spares one key of the k.
    return F.pad(dots(queries, keys[:, 1:] - keys[:, :1], read), (0, 0, 1, 0))


class BytesAddPatches(TensorModule):
    """Takes the place of `BytesReadPatches` in a decoder without cross-attention."""

    layers_in_steps, runs_on_numpy = (), True

    def for_bytes(self, patch_states: Tensor) -> Tensor:
        return patch_states

    def forward(self, byte_states: Tensor, patch_values: Tensor, read: Tensor | None) -> Tensor:
        return byte_states + (patch_values if read is None else patch_values.index_select(0, read))
