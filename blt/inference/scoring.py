"""What a model makes of given text: its log-probabilities, entropies, patches and states."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from blt.batch import BOS, EOS, Batch, Segment, to_bytes
from blt.data.windows import BATCH_BYTES, grouped, window_batches, windows
from blt.documents import ByteData, Document
from blt.errors import GIVES_NAN, BLTError, require
from blt.generation.sampling import BYTES, by_spelling
from blt.models.base import Model, evaluating
from blt.nn.kernels.fused import entropy_of
from blt.patching.base import Patcher

_MOST_SHARERS = 8  # Attention still holds each segment whole, so a batch may be only so much longer.
_MOST_SCORED_TOKENS = 16_384  # Their logits, over a large vocabulary, take gigabytes.
_MOST_BYTES_A_TOKEN = 64  # On average. It spares tokenizing a text that cannot fit.


@torch.no_grad()
def scores(
    model: Model, patcher: Patcher | None, documents: Sequence[Document], batch_bytes: int
) -> list[tuple[Tensor, bool]]:
    documents = [*map(_checked, documents)]
    log_probs, likeliest = [torch.empty(0)], [torch.empty(0, dtype=torch.bool)]
    entropy = patcher.entropy_pass() if patcher else None
    for group in _groups(model, patcher, documents, batch_bytes):
        batch = Batch.pack(group).to(model.device)
        batch = batch.with_entropies(entropy.once_for_each_start(batch)) if entropy else batch
        with evaluating(model):
            losses, hits = model.losses_and_hits(patcher.patch(batch) if patcher else batch)
        require(not losses.isnan().any(), GIVES_NAN)
        log_probs.append(-losses[batch.scored].cpu())
        likeliest.append(hits[batch.scored].cpu())
    sizes = [len(document.data) - document.prompt_bytes for document in documents]
    pairs = zip(torch.cat(log_probs).split(sizes), torch.cat(likeliest).split(sizes), strict=True)
    return [(values, bool(hits.all())) for values, hits in pairs]


def _checked(document: object) -> Document:
    if not isinstance(document, Document):
        raise BLTError(f"score takes a list of blt.Document, and not of {type(document).__name__}.")
    if not isinstance(document.data, bytes | np.ndarray):
        document = Document(to_bytes(document.data), document.prompt_bytes)
    require(
        isinstance(document.prompt_bytes, int | np.integer)
        and 0 <= document.prompt_bytes <= len(document.data),
        f"prompt_bytes is {document.prompt_bytes!r}, and must be 0 to the document's {len(document.data):,} bytes.",
    )
    return document


def context_for(model: Model, patcher: Patcher | None, data: ByteData) -> int:
    """The bytes in a window. A pretrained token model has the whole text in one, if its tokens fit."""
    config, tokens = model.config, patcher.token_vocabulary() if patcher else None
    most = min(config.whole_tokens or 0, _MOST_SCORED_TOKENS)
    is_in_question = config.context <= len(data) <= _MOST_BYTES_A_TOKEN * most
    if tokens and is_in_question and config.tokens_in(tokens.inputs(BOS, bytes(data))) <= most:
        return len(data) // 2 * 2 + 2
    return config.context


def _groups(
    model: Model, patcher: Patcher | None, documents: Sequence[Document], batch_bytes: int
) -> Iterator[list[Segment]]:
    """A context that the segment before has too counts once, since the model reads it once."""
    shares_prefixes, last_context = model.shares_prefixes, b""

    def size_of(segment: Segment) -> int:
        nonlocal last_context
        before, last_context = last_context, segment.ids[: segment.unscored].tobytes()
        shared = segment.unscored if shares_prefixes and before == last_context else 0
        return max(len(segment) - shared, len(segment) // _MOST_SHARERS)

    segments = (
        each
        for document in documents
        for each in windows(document, context_for(model, patcher, document.data))
    )
    return grouped(segments, batch_bytes, size_of)


def with_alternatives(
    model: Model, patcher: Patcher | None, spellings: Sequence[bytes], data: bytes, count: int
) -> Iterator[tuple[list[float], list[dict[bytes, float]]]]:
    """Each byte's log-probability, and those of the `count` likeliest in its place. A token's go to its last byte.

    They come a window at a time, so that the caller can do other work in between.
    """
    for window in windows(Document(data), context_for(model, patcher, data)):
        plain, log_probs, tops = Batch.pack([window]), [], []
        with torch.no_grad(), evaluating(model):
            batch = patcher.patch(plain.to(model.device)) if patcher else plain.to(model.device)
            output = model.run(batch)
        logits, own = output.logits.float().log_softmax(-1), output.losses.neg().tolist()
        require(not logits.isnan().any(), GIVES_NAN)
        places = range(len(batch)) if batch.token_ends is None else batch.token_ends.tolist()
        best = zip(*(each.tolist() for each in logits.topk(count)), strict=True)
        found = dict(zip(places, best, strict=True))
        targets = plain.targets.tolist()
        for place in plain.scored.nonzero()[:, 0].tolist():
            values, ids = found.get(place, ([0.0][:count], [targets[place]][:count]))
            log_probs.append(own[place] + 0.0)  # Never minus zero.
            tops.append(by_spelling(spellings if place in found else BYTES.spellings, ids, values))
        yield log_probs, tops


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
def entropies_of(model: Model, patcher: Patcher | None, documents: Sequence[Document]) -> list[Tensor]:
    require(
        not (tokens := patcher and patcher.token_vocabulary()) or tokens.id_bytes == 1,
        "A token model predicts whole tokens, so it has no entropy for each byte.",
    )
    entropy, found = patcher.entropy_pass() if patcher else None, [torch.empty(0)]
    for batch in window_batches(documents, model.config.context, BATCH_BYTES):
        batch = batch.to(model.device)
        if entropy:
            values = entropy(batch)
        else:
            batch = patcher.patch(batch) if patcher else batch
            with evaluating(model):
                own = model.cutting_entropies(batch)
                values = entropy_of(model.run(batch).logits) if own is None else own
        found.append((batch.by_byte(values) if batch.tokens else values)[batch.scored].cpu())
    return list(torch.cat(found).split([len(document.data) for document in documents]))


def states_of(
    model: Model, prepare: Callable[[Batch], Batch], documents: Sequence[Document], grad: bool = False
) -> list[States]:
    context, device = model.config.context, model.device if grad else torch.device("cpu")
    segments = (each for document in documents for each in windows(document, context, with_eos=True))
    by_byte, by_patch, is_end = [], [], []
    for group in grouped(segments, BATCH_BYTES):
        with torch.set_grad_enabled(grad), nullcontext() if grad else evaluating(model):
            batch = prepare(replace(Batch.pack(group), closes_patches=True))
            output = model.run(batch, with_states=True)
        require(
            "bytes" in output.states,
            f"{type(model).__name__} gives no states. Name their layers in its state_layers method.",
        )
        wanted = batch.scored & ~batch.segments.starts
        by_byte.append(output.states["bytes"][wanted].to(device))
        if output.layouts and "patches" in output.states:
            layout = output.layouts[0]
            ends = wanted & (layout.ends | (batch.targets == EOS))
            by_patch.append(output.states["patches"][layout.own[ends]].to(device))
            is_end.append(ends[wanted].cpu())
    sizes = [len(document.data) for document in documents]
    byte_states = torch.cat(by_byte).split(sizes) if documents else ()
    if not by_patch:
        return [States(each, None) for each in byte_states]
    counts = [int(part.sum()) for part in torch.cat(is_end).split(sizes)]
    return [States(*pair) for pair in zip(byte_states, torch.cat(by_patch).split(counts), strict=True)]
