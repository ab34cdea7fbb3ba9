"""Bits per byte: the summed loss of the byte targets over their count, each scored once. Labels are counted beside it."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

import torch

from blt.batch import BYTE_OFFSET, Batch
from blt.data.windows import BATCH_BYTES, grouped, windows
from blt.distributed import ranks
from blt.documents import Document
from blt.evaluation.labels import Confusion, label_metrics
from blt.inference.language_model import LanguageModel
from blt.models.base import Model, evaluating
from blt.models.label_head import label_head_of

log = logging.getLogger(__name__)

_DRIFT = 1.25


@dataclass(frozen=True)
class Score:
    nats: float = 0.0
    bytes: int = 0
    documents: int = 0
    patches: int = 0
    characters: int = 0  # Bytes that do not continue a UTF-8 character.
    confusion: Confusion = field(default_factory=Confusion)

    def __add__(self, other: "Score") -> "Score":
        return Score(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def bpb(self) -> float:
        return self.nats / math.log(2) / self.bytes

    @property
    def bpc(self) -> float:
        """Bits per character, which compares scripts whose characters take different numbers of bytes."""
        return self.nats / math.log(2) / max(self.characters, 1)

    @property
    def patch_size(self) -> float | None:
        return self.bytes / self.patches if self.patches else None

    def summary(self) -> dict[str, float | int | None]:
        return {
            "bpb": self.bpb,
            "bpc": self.bpc,
            "bytes": self.bytes,
            "documents": self.documents,
            "patch_size": self.patch_size,
            **({**label_metrics(self.confusion), "labels": self.confusion.total()} if self.confusion else {}),
        }


def this_ranks_batches(documents: Iterable[Document], context: int, batch_bytes: int) -> Iterator[Batch]:
    """Every rank passes the same documents, and gets as many batches: a sharded model needs all in each pass."""
    groups = grouped(
        (segment for document in documents for segment in windows(document, context)), batch_bytes
    )
    while shares := list(islice(groups, ranks.world_size())):
        yield Batch.pack(shares[ranks.rank()]) if ranks.rank() < len(shares) else Batch.filler()


def score_of(model: Model, batch: Batch) -> Score:
    """Of a prepared batch."""
    head, confusion = label_head_of(model), Confusion()
    output, scored = model.run(batch, with_states=bool(head)), batch.scored_bytes
    if head and batch.labels:
        predicted = (head.names[each] for each in head.logits(output, batch).argmax(1).tolist())
        confusion.update(zip(batch.labels.names, predicted, strict=True))
    patches = int(output.layouts[0].ends[scored].sum()) if output.layouts else 0
    characters = int(((batch.targets[scored] - BYTE_OFFSET) >> 6 != 0b10).sum())
    losses = output.losses[scored].cpu().double()
    return Score(losses.sum().item(), len(losses), 0, patches, characters, confusion)


def summed_over_ranks(own: Score) -> Score:
    return sum(ranks.gathered(own), Score())


@torch.no_grad()
def score(lm: LanguageModel, documents: Iterable[Document], batch_bytes: int = BATCH_BYTES) -> Score:
    """With several ranks, each passes the same documents and scores a share of them."""
    count = 0

    def counted() -> Iterator[Document]:
        nonlocal count
        for document in documents:
            count += 1
            yield document

    batches = ranks.progress(
        this_ranks_batches(counted(), lm.model.config.context, batch_bytes), "Scoring", "batch"
    )
    with evaluating(lm.model):
        own = sum((score_of(lm.model, lm.prepare(batch)) for batch in batches), Score())
    return replace(summed_over_ranks(own), documents=count)


def warn_of_drift(name: str, result: Score, trained: float | None) -> None:
    if trained and result.patch_size and not 1 / _DRIFT < result.patch_size / trained < _DRIFT:
        log.warning(
            f"{name}: patches average {result.patch_size:.2f} bytes, against {trained:.2f} in training, "
            "so the model spends a different amount of compute per byte here."
        )
