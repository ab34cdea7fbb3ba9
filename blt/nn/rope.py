"""Rotary position embeddings computed in fp32."""

import math

import torch
from torch import Tensor

from blt.compiling import operator
from blt.nn.config import TransformerConfig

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
