"""Elementwise layers with their backward passes written out, which saves passes and activations.

The plain form serves wherever there is no backward pass, or a compiler fuses it anyway.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def trains_eagerly(x: Tensor) -> bool:
    return x.requires_grad and not torch.compiler.is_compiling()


def swiglu(gate_up: Tensor) -> Tensor:
    """[n, 2 · width] to [n, width]."""
    out: Tensor = _SwiGLU.apply(gate_up) if trains_eagerly(gate_up) else _plain_swiglu(gate_up)
    return out


def _plain_swiglu(gate_up: Tensor) -> Tensor:
    gate, up = gate_up.chunk(2, dim=1)
    return F.silu(gate).mul_(up)


class _SwiGLU(torch.autograd.Function):
    """Keeps its slopes in place of its inputs, so the backward pass is one product."""

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        slopes = torch.empty_like(gate_up)
        (gate, up), (by_gate, by_up) = gate_up.chunk(2, dim=1), slopes.chunk(2, dim=1)
        opening = torch.sigmoid(gate, out=by_gate)
        out = torch.mul(gate, opening, out=by_up) * up
        torch.lerp(out, up, opening, out=by_gate)
        ctx.save_for_backward(slopes)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        slopes: Tensor = ctx.saved_tensors[0]
        return (slopes.view(len(slopes), 2, -1) * grad[:, None]).flatten(1)


def relu2(up: Tensor) -> Tensor:
    out: Tensor = _ReLU2.apply(up) if trains_eagerly(up) else up.relu().square()
    return out


class _ReLU2(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, up: Tensor) -> Tensor:
        ctx.save_for_backward(positive := up.relu())
        return positive * positive

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.addcmul(grad.new_zeros(()), grad, ctx.saved_tensors[0], value=2)


ACTIVATIONS = {"swiglu": swiglu, "relu2": relu2}


def added_to(stream: Tensor, update: Tensor) -> Tensor:
    if torch.compiler.is_compiling() and stream.dtype == update.dtype == torch.bfloat16:
        # Left to itself the compiler joins the sum to the product before it, which first copies the stream.
        return (stream.float() + update).to(stream.dtype)
    return stream + update


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """In the precision of `x`."""
    if x.dtype != torch.float32 and x.is_cuda:
        # CUDA's autocast would give fp32, which flash attention does not take. The kernel sums in fp32 anyway.
        with torch.autocast("cuda", enabled=False):
            return torch.rms_norm(x, x.shape[-1:], weight, eps)
    if x.is_cpu and trains_eagerly(x) and x.dtype != torch.float64:  # Only GPUs have a fused kernel.
        out: Tensor = _RMSNorm.apply(x.float(), weight.float(), eps)
        return out.to(x.dtype)
    return torch.rms_norm(x, x.shape[-1:], weight, eps)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (
            torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        )
        ctx.save_for_backward(x, weight, scale)
        out: Tensor = (x * scale).mul_(weight)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        # Both reductions are matrix-vector products with the same matrix.
        product = (grad * x).flatten(0, -2)
        along_x = (product @ weight).view_as(scale) * scale.square() / x.shape[-1]
        grad_x = (grad * weight).addcmul_(x, along_x, value=-1).mul_(scale)
        return grad_x, scale.flatten() @ product, None


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        # Traced, the gradient of torch's own would compare each target with every id, twice.
        return (logits := logits.float()).logsumexp(1) - logits.gather(1, targets[:, None])[:, 0]
    return F.cross_entropy(logits.float(), targets, reduction="none")


def entropy_of(logits: Tensor) -> Tensor:
    """In nats and fp32, over the last axis."""
    # The floor keeps a logit of -inf from giving 0 · inf.
    log_probs = logits.log_softmax(-1, dtype=torch.float32).clamp_(min=-1e4)
    return -log_probs.exp().mul_(log_probs).sum(-1)
