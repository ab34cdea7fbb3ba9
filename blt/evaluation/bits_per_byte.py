"""Bits per byte: the summed loss of the byte targets over their count, each scored once."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from blt.batch import BYTE_OFFSET, Batch, Document
from blt.data.windows import BATCH_BYTES, grouped, windows
from blt.distributed import ranks
from blt.inference.language_model import LanguageModel
from blt.models.base import Model, evaluating

log = logging.getLogger(__name__)

_DRIFT = 1.25


@dataclass(frozen=True)
class Score:
    nats: float = 0.0
    bytes: int = 0
    documents: int = 0
    patches: int = 0
    characters: int = 0  # Bytes that do not continue a UTF-8 character.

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
        }


def this_ranks_batches(documents: Iterable[Document], context: int, batch_bytes: int) -> Iterator[Batch]:
    """Every rank passes the same documents, and gets as many batches: a sharded model needs all in each pass."""
    groups = grouped(
        (segment for document in documents for segment in windows(document, context)), batch_bytes
    )
    while shares := list(islice(groups, ranks.world_size())):
        yield Batch.pack(shares[ranks.rank()]) if ranks.rank() < len(shares) else Batch.filler()


def sums_of(model: Model, batch: Batch) -> Tensor:
    """[nats, bytes, patches, characters] of a prepared batch."""
    output, scored = model.run(batch), batch.scored_bytes
    patches = output.layouts[0].ends[scored].sum().item() if output.layouts else 0
    characters = ((batch.targets[scored] - BYTE_OFFSET) >> 6 != 0b10).sum().item()
    losses = output.losses[scored].cpu().double()
    return losses.new_tensor([losses.sum().item(), len(losses), patches, characters])


def summed_over_ranks(sums: Iterable[Tensor], documents: int = 0) -> Score:
    nats, size, patches, characters = ranks.summed(sum(sums, torch.zeros(4, dtype=torch.float64))).tolist()
    return Score(nats, int(size), documents, int(patches), int(characters))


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
        sums = [sums_of(lm.model, lm.prepare(batch)) for batch in batches]
    return summed_over_ranks(sums, count)


def warn_of_drift(name: str, result: Score, trained: float | None) -> None:
    if trained and result.patch_size and not 1 / _DRIFT < result.patch_size / trained < _DRIFT:
        log.warning(
            f"{name}: patches average {result.patch_size:.2f} bytes, against {trained:.2f} in training, "
            "so the model spends a different amount of compute per byte here."
        )
