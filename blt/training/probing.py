"""Tries a user's model on a few rows before it trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial

import torch
from torch import Tensor, nn

from blt.batch import Batch
from blt.errors import require
from blt.inference.language_model import LanguageModel
from blt.models.base import evaluating

_POSITIONS = 96
_FAINT = 1e-3


@torch.no_grad()
def probe(lm: LanguageModel, sample: Batch, device: torch.device) -> float:
    """Refuses a model that reads the future, or other documents.

    Returns the size of the patches that it uses, which is 1 if it has none.
    """
    model, name = lm.model, type(lm.model).__name__
    size = sum(weight.nbytes for weight in model.parameters())
    if device.type == "cuda" and size > torch.cuda.get_device_properties(device).total_memory / 3:
        device = torch.device("cpu")  # Where it has been built.
        lm = LanguageModel(model, deepcopy(lm.patcher).to(device) if lm.patcher else None)
    model.to(device)
    ids = max(sample.inputs.split(sample.segments.lengths), key=len)[:_POSITIONS].tolist()
    half, other = (len(ids) + 1) // 2, ids[::-1]
    agree = partial(torch.allclose, atol=2e-2 if device.type == "cuda" else 1e-3, equal_nan=True)
    # A token is predicted whole, so the tokens of a text's start may change with its end. Ids do not.
    reads_tokens = lm.patcher and lm.patcher.token_vocabulary()

    def logits(*segments: list[int]) -> Tensor:
        batch = Batch.of_inputs(segments)
        return model.run(batch.to(device) if reads_tokens else lm.prepare(batch)).logits

    require(
        not any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules()),
        f"{name} reads the future in training, through the statistics of a batch norm. Use LayerNorm or RMSNorm.",
    )
    with evaluating(model):
        layouts = model.run(lm.prepare(sample)).layouts
        with _awakened(model):
            whole = logits(ids)
            require(
                agree(logits(ids[:half]), whole[:half]),
                f"{name} reads the future: its predictions for a text's start change with the bytes after it.\n"
                "A convolution must be padded on the left only: batch.segments.recent does that.",
            )
            require(
                agree(logits(other, ids, other)[len(ids) : -len(ids)], whole),
                f"{name} reads across the edge between two documents, so its scores would depend on the batch.\n"
                "Keep each position to its own segment: see batch.segments, and batch.segments.recent.",
            )
    return len(sample) / layouts[0].count if layouts else 1.0


@contextmanager
def _awakened(model: nn.Module) -> Iterator[None]:
    """A layer that starts at zero, or behind a closed gate, hides what it reads until it has learnt."""
    generator, kept = torch.Generator().manual_seed(0), {}
    for weight in model.parameters():
        if (
            weight.numel()
            and weight.is_floating_point()
            and (weight.ndim < 2 or weight.norm(torch.inf) < _FAINT)
        ):
            kept[weight] = weight.data
            scale = 0.1 if weight.ndim < 2 else weight[0].numel() ** -0.5
            noise = torch.randn(weight.shape, generator=generator).mul_(scale).to(weight)
            weight.data = noise.add_(weight.data.clamp(-2, 2))
    try:
        yield
    finally:
        for weight, values in kept.items():
            weight.data = values
