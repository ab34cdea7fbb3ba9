"""Muon's way to make an update nearly orthogonal."""

import torch
from torch import Tensor

# Of the polynomial that each step applies to the singular values.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring the singular values of each matrix near 1."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    # Most CPUs have no bf16 units.
    x = (x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)).to(torch.bfloat16 if x.is_cuda else x.dtype)
    is_oblong = x.dtype != torch.bfloat16 and x.shape[-1] >= 2 * x.shape[-2]
    x = _iterated_on_squares(x) if is_oblong else _iterated(x)
    return (x.mT if tall else x).to(matrices.dtype)


def _higher_terms(gram: Tensor) -> Tensor:
    return torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)


def _factor(gram: Tensor) -> Tensor:
    factor = _higher_terms(gram)
    factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
    return factor


def _iterated(x: Tensor) -> Tensor:
    for _ in range(5):
        x = torch.baddbmm(x, _higher_terms(x @ x.mT), x, beta=_LINEAR)
    return x


def _iterated_on_squares(x: Tensor) -> Tensor:
    """The same, with two products of the full size in place of ten. It needs more precision than bf16 has."""
    gram = x @ x.mT
    total = factor = _factor(gram)
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = _factor(gram)
        total = factor @ total
    return total @ x
