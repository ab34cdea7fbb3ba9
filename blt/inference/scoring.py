"""The log-probabilities of given text."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from blt.batch import Batch, Document, Segment
from blt.errors import require
from blt.inference.alphabet import BYTES, alphabet_of, by_spelling
from blt.inference.windows import BATCH_BYTES, grouped, window_batches, windows
from blt.models.base import Model, evaluating
from blt.patching.base import Patcher

_NAN = "The model gives NaN: its weights are damaged or have diverged."
_MOST_SHARERS = 8  # Attention still holds each segment whole, so a batch may be only so much longer.


@torch.no_grad()
def scores(
    model: Model, patcher: Patcher | None, documents: Sequence[Document], batch_bytes: int
) -> list[tuple[Tensor, bool]]:
    log_probs, likeliest = [torch.empty(0)], [torch.empty(0, dtype=torch.bool)]
    entropy = patcher.entropy_pass() if patcher else None
    for group in _groups(model, documents, batch_bytes):
        batch = Batch.pack(group).to(model.device)
        batch = batch.with_entropies(entropy.once_for_each_start(batch)) if entropy else batch
        with evaluating(model):
            losses, hits = model.losses_and_hits(patcher.patch(batch) if patcher else batch)
        require(not losses.isnan().any(), _NAN)
        log_probs.append(-losses[batch.scored].cpu())
        likeliest.append(hits[batch.scored].cpu())
    sizes = [len(document.data) - document.prompt_bytes for document in documents]
    pairs = zip(torch.cat(log_probs).split(sizes), torch.cat(likeliest).split(sizes), strict=True)
    return [(values, bool(hits.all())) for values, hits in pairs]


def _groups(model: Model, documents: Sequence[Document], batch_bytes: int) -> Iterator[list[Segment]]:
    """A context that the segment before has too counts once, since the model reads it once."""
    takes_forks, last_context = model.takes_forks, b""

    def size_of(segment: Segment) -> int:
        nonlocal last_context
        before, last_context = last_context, segment.ids[: segment.unscored].tobytes()
        shared = segment.unscored if takes_forks and before == last_context else 0
        return max(len(segment) - shared, len(segment) // _MOST_SHARERS)

    segments = (each for document in documents for each in windows(document, model.config.context))
    return grouped(segments, batch_bytes, size_of)


@torch.no_grad()
def with_alternatives(
    model: Model, patcher: Patcher | None, data: bytes, count: int
) -> tuple[list[float], list[dict[bytes, float]]]:
    """Each byte's log-probability, and those of the `count` likeliest in its place. A token's go to its last byte."""
    log_probs, tops, spellings = list[float](), list[dict[bytes, float]](), alphabet_of(patcher).spellings
    for plain in window_batches([Document(data)], model.config.context, BATCH_BYTES):
        batch = patcher.patch(plain.to(model.device)) if patcher else plain.to(model.device)
        with evaluating(model):
            output = model.run(batch)
        logits, own = output.logits.float().log_softmax(-1), output.losses.neg().tolist()
        require(not logits.isnan().any(), _NAN)
        places = range(len(batch)) if batch.token_ends is None else batch.token_ends.tolist()
        best = zip(*(each.tolist() for each in logits.topk(count)), strict=True)
        found = dict(zip(places, best, strict=True))
        targets = plain.targets.tolist()
        for place in plain.scored.nonzero()[:, 0].tolist():
            values, ids = found.get(place, ([0.0][:count], [targets[place]][:count]))
            log_probs.append(own[place] + 0.0)  # Never minus zero.
            tops.append(by_spelling(spellings if place in found else BYTES.spellings, ids, values))
    return log_probs, tops
