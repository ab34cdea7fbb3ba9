"""Tries a user's model on a few rows before it trains."""

import logging
from functools import partial

import torch

from blt.batch import Batch
from blt.errors import require
from blt.inference.language_model import LanguageModel
from blt.models.base import evaluating

log = logging.getLogger(__name__)

_POSITIONS = 96


@torch.no_grad()
def probe(lm: LanguageModel, sample: Batch, device: torch.device) -> float:
    """Refuses a model that reads the future, and warns of one that reads other documents.

    Returns the size of the patches that it uses, which is 1 if it has none.
    """
    model, name, on_gpu = lm.model, type(lm.model).__name__, device.type == "cuda"
    size = sum(weight.nbytes for weight in model.parameters())
    if on_gpu and size > torch.cuda.get_device_properties(device).total_memory / 2:
        log.warning(
            f"Warning: {name} is too large to try on one device, so nothing checks that it is causal."
        )
        return 1.0
    model.to(device)
    ids = max(sample.inputs.split(sample.segments.lengths), key=len)[:_POSITIONS].tolist()
    half = (len(ids) + 1) // 2
    agree = partial(torch.allclose, atol=2e-2 if on_gpu else 1e-3, equal_nan=True)

    def logits(*segments: list[int]) -> torch.Tensor:
        return model.run(lm.prepare(Batch.of_inputs(segments))).logits

    with evaluating(model):
        layouts = model.run(lm.prepare(sample)).layouts
        # A token is predicted whole, so the tokens of a text's start may change with its end.
        if not (lm.patcher and lm.patcher.token_vocabulary()):
            whole = logits(ids)
            require(
                agree(logits(ids[:half]), whole[:half]),
                f"{name} reads the future: its predictions for a text's start change with the bytes after it.\n"
                "A convolution must be padded on the left only: batch.segments.recent does that.",
            )
            if not agree(logits(ids[::-1], ids)[len(ids) :], whole):
                log.warning(
                    f"Warning: {name} reads across the edge between two documents of a batch, so its scores "
                    "will depend on the batch size and the number of ranks. See batch.segments."
                )
    return len(sample) / layouts[0].count if layouts else 1.0
