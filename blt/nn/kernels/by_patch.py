"""Sums and products between each byte and its one patch.

`dots`, `mixed` and `pooled` are the three sides of one product, of weights [n, k, heads], a vector for each byte
[n, heads, width], and k for each patch [patches, k, heads, width]. Each one's gradients are the other two. None of
them stores the patches' vectors as [n, k, heads, width], or keeps a copy of them for each byte.
"""

from functools import reduce
from typing import Any

import torch
from torch import Tensor

from blt.compiling import operator
from blt.nn.kernels.fused import trains_eagerly


def max_by_patch(x: Tensor, own: Tensor, patches: int) -> Tensor:
    """[n, …] to [patches, …]; zero for a patch with no bytes."""
    index = own.view(-1, *[1] * (x.ndim - 1)).expand_as(x)
    if x.is_cpu and trains_eagerly(x):
        out: Tensor = _Max.apply(x, own, index, patches)
        return out
    return x.new_zeros(patches, *x.shape[1:]).scatter_reduce(0, index, x, "amax", include_self=False)


class _Max(torch.autograd.Function):
    """Torch's own spends most of its time on what the result held before. Equal values share the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, own: Tensor, index: Tensor, patches: int) -> Tensor:
        least = x.new_zeros(patches, *[1] * (x.ndim - 1)).index_fill_(0, own, -torch.inf)
        out = least.repeat(1, *x.shape[1:])
        ctx.save_for_backward(x, own, out.scatter_reduce_(0, index, x, "amax"))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        x, own, out = ctx.saved_tensors
        is_highest = out.index_select(0, own).eq_(x)
        shares = grad / sum_by_patch(is_highest, own, len(out))
        return is_highest.mul_(shares.index_select(0, own)), None, None, None


def sum_by_patch(x: Tensor, own: Tensor, patches: int) -> Tensor:
    return x.new_zeros(patches, *x.shape[1:]).index_add_(0, own, x)


def mean_by_patch(x: Tensor, own: Tensor, patches: int) -> Tensor:
    sizes = sum_by_patch(torch.ones_like(x[:, :1], dtype=torch.float32), own, patches)
    return (sum_by_patch(x.float(), own, patches) / sizes.clamp(min=1)).to(x.dtype)


def same_for_each_patch(x: Tensor, own: Tensor, patches: int) -> Tensor:
    """[width] to [patches, width]."""
    return x.expand(patches, -1)


def _is_fused(x: Tensor) -> bool:
    """A GPU's compiler takes all k at once without storing the products, and so reads each byte's vector once."""
    return torch.compiler.is_compiling() and not x.is_cpu


def _dots(of_bytes: Tensor, of_patches: Tensor, patch: Tensor) -> Tensor:
    exact = torch.promote_types(of_bytes.dtype, torch.float32)
    if _is_fused(of_bytes):
        return (of_patches.index_select(0, patch) * of_bytes[:, None]).sum(3, dtype=exact)
    products = (each.index_select(0, patch).mul_(of_bytes) for each in of_patches.unbind(1))
    return torch.stack([each.sum(2, dtype=exact) for each in products], dim=1)


def _mixed(weights: Tensor, of_patches: Tensor, patch: Tensor) -> Tensor:
    pairs = zip(of_patches.unbind(1), weights[..., None].unbind(1), strict=True)
    return reduce(Tensor.add_, (each.index_select(0, patch).mul_(weight) for each, weight in pairs))


# The compiler would add value by value, and atomically, which suits a GPU only.
@operator(like=lambda weights, x, patch, patches: x.new_empty(patches, *weights.shape[1:], x.shape[2]))
def _weighted_sums(weights: Tensor, of_bytes: Tensor, patch: Tensor, patches: int) -> Tensor:
    products = ((weight * of_bytes).flatten(1) for weight in weights[..., None].unbind(1))
    sums = torch.stack([sum_by_patch(each, patch, patches) for each in products], dim=1)
    return torch.unflatten(sums, 2, of_bytes.shape[1:]).to(of_bytes.dtype)


def _pooled(weights: Tensor, of_bytes: Tensor, patch: Tensor, patches: int) -> Tensor:
    if _is_fused(of_bytes):
        return sum_by_patch(weights[..., None] * of_bytes[:, None], patch, patches).to(of_bytes.dtype)
    return _weighted_sums(weights, of_bytes, patch, patches)


class _Dots(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, of_bytes: Tensor, of_patches: Tensor, patch: Tensor) -> Tensor:
        ctx.save_for_backward(of_bytes, of_patches, patch)
        return _dots(of_bytes, of_patches, patch)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        of_bytes, of_patches, patch = ctx.saved_tensors
        return _mixed(grad, of_patches, patch), _pooled(grad, of_bytes, patch, of_patches.shape[0]), None


class _Mixed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, of_patches: Tensor, patch: Tensor) -> Tensor:
        ctx.save_for_backward(weights, of_patches, patch)
        return _mixed(weights, of_patches, patch)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        weights, of_patches, patch = ctx.saved_tensors
        return _dots(grad, of_patches, patch), _pooled(weights, grad, patch, of_patches.shape[0]), None


class _Pooled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, of_bytes: Tensor, patch: Tensor, patches: int) -> Tensor:
        ctx.save_for_backward(weights, of_bytes, patch)
        return _pooled(weights, of_bytes, patch, patches)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        weights, of_bytes, patch = ctx.saved_tensors
        return _dots(of_bytes, grad, patch), _mixed(weights, grad, patch), None, None


def dots(of_bytes: Tensor, of_patches: Tensor, patch: Tensor) -> Tensor:
    """Of each byte's vector with those of its patch, in fp32."""
    out: Tensor = _Dots.apply(of_bytes, of_patches, patch)
    return out


def mixed(weights: Tensor, of_patches: Tensor, patch: Tensor) -> Tensor:
    """For each byte, the weighted sum of its patch's vectors."""
    out: Tensor = _Mixed.apply(weights, of_patches, patch)
    return out


def pooled(weights: Tensor, of_bytes: Tensor, patch: Tensor, patches: int) -> Tensor:
    """For each patch, k weighted sums of its bytes' vectors."""
    out: Tensor = _Pooled.apply(weights, of_bytes, patch, patches)
    return out
