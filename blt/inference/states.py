"""What a model makes of a text: its patches, and its states."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from blt.batch import EOS, Batch, Document
from blt.errors import require
from blt.inference.windows import BATCH_BYTES, grouped, window_batches, windows
from blt.models.base import Model, evaluating


class States(NamedTuple):
    bytes: Tensor  # [bytes, width]: after reading each byte
    patches: Tensor | None  # [patches, width]; None if the model has none


@torch.no_grad()
def split_into_patches(
    data: bytes, ends_of: Callable[[Batch], Tensor], context: int, device: torch.device
) -> list[bytes]:
    batches = (batch.to(device) for batch in window_batches([Document(data)], context, BATCH_BYTES))
    ends = [ends_of(batch)[batch.scored].cpu() for batch in batches]
    # Position i holds byte i - 1, and position 0 holds BOS, which is a patch of no bytes.
    cuts = torch.cat(ends).nonzero()[:, 0].tolist() if ends else []
    return [data[start:stop] for start, stop in pairwise([*cuts, len(data)])]


@torch.no_grad()
def states_of(model: Model, prepare: Callable[[Batch], Batch], documents: Sequence[Document]) -> list[States]:
    context = model.config.context
    segments = (each for document in documents for each in windows(document, context, with_eos=True))
    by_byte, by_patch, is_end = [], [], []
    for group in grouped(segments, BATCH_BYTES):
        batch = prepare(replace(Batch.pack(group), closes_patches=True))
        with evaluating(model):
            output = model.run(batch, with_states=True)
        require(
            "bytes" in output.states,
            f"{type(model).__name__} gives no states. Name their layers in its state_layers method.",
        )
        wanted = batch.scored & ~batch.segments.starts
        by_byte.append(output.states["bytes"][wanted].cpu())
        if output.layouts and "patches" in output.states:
            layout = output.layouts[0]
            ends = wanted & (layout.ends | (batch.targets == EOS))
            by_patch.append(output.states["patches"][layout.own[ends]].cpu())
            is_end.append(ends[wanted].cpu())
    sizes = [len(document.data) for document in documents]
    byte_states = torch.cat(by_byte).split(sizes)
    if not by_patch:
        return [States(each, None) for each in byte_states]
    counts = [int(part.sum()) for part in torch.cat(is_end).split(sizes)]
    return [States(*pair) for pair in zip(byte_states, torch.cat(by_patch).split(counts), strict=True)]
