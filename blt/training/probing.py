"""Tries a user's model on a few rows before it trains."""

import logging
from collections.abc import Callable

import torch

from blt.batch import Batch
from blt.errors import require
from blt.models.base import Model, evaluating

log = logging.getLogger(__name__)

_POSITIONS = 96


@torch.no_grad()
def probe(model: Model, patch: Callable[[Batch], Batch], sample: Batch) -> float:
    """Refuses a model that reads the future, and warns of one that reads other documents.

    Returns the size of the patches that it uses, which is 1 if it has none.
    """
    name, first = type(model).__name__, max(sample.inputs.split(sample.segments.lengths), key=len)
    ids = first[:_POSITIONS].tolist()
    half = (len(ids) + 1) // 2

    def logits(*segments: list[int]) -> torch.Tensor:
        return model.run(patch(Batch.of_inputs(segments))).logits

    with evaluating(model):
        layouts = model.run(patch(sample)).layouts
        # A token is predicted whole, so the tokens of a text's start may change with its end.
        if patch(sample).tokens is None:
            whole = logits(ids)
            require(
                torch.allclose(logits(ids[:half]), whole[:half], atol=1e-3, equal_nan=True),
                f"{name} reads the future: its predictions for a text's start change with the bytes after it.\n"
                "A convolution must be padded on the left only: batch.segments.recent does that.",
            )
            if not torch.allclose(logits(ids[::-1], ids)[len(ids) :], whole, atol=1e-3, equal_nan=True):
                log.warning(
                    f"Warning: {name} reads across the edge between two documents of a batch, so its scores "
                    "will depend on the batch size and the number of ranks. See batch.segments."
                )
    return len(sample) / layouts[0].count if layouts else 1.0
