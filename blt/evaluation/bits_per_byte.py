"""Bits per byte: the summed loss of the byte targets over their count, each scored once."""

import logging
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

import torch

from blt import ranks
from blt.batch import Batch
from blt.data.store import Document
from blt.inference.language_model import BATCH_BYTES, LanguageModel
from blt.inference.windows import grouped, windows

log = logging.getLogger(__name__)

_DRIFT = 1.25


@dataclass(frozen=True)
class Score:
    nats: float = 0.0
    bytes: int = 0
    documents: int = 0
    patches: int = 0

    def __add__(self, other: "Score") -> "Score":
        return Score(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    @property
    def bpb(self) -> float:
        return self.nats / math.log(2) / self.bytes

    @property
    def patch_size(self) -> float | None:
        return self.bytes / self.patches if self.patches else None

    def summary(self) -> dict[str, float | int | None]:
        return {
            "bpb": self.bpb,
            "bytes": self.bytes,
            "documents": self.documents,
            "patch_size": self.patch_size,
        }


@torch.no_grad()
def score(lm: LanguageModel, documents: Iterable[Document], batch_bytes: int = BATCH_BYTES) -> Score:
    """With several ranks, each passes the same documents and scores a share of them."""
    count = 0

    def counted() -> Iterator[Document]:
        nonlocal count
        for document in documents:
            count += 1
            yield document

    segments = (segment for document in counted() for segment in windows(document, lm.model.config.context))
    groups = grouped(segments, batch_bytes)
    rounds = iter(lambda: list(islice(groups, ranks.world_size())), [])
    totals = torch.zeros(3, dtype=torch.float64)
    for shares in ranks.progress(rounds, "Scoring", "batch"):
        # A sharded model needs every rank in every forward pass.
        batch = lm.prepare(Batch.pack(shares[ranks.rank()]) if ranks.rank() < len(shares) else Batch.filler())
        patches = batch.patches.ends[batch.scored].sum().item() if batch.patches else 0
        losses = lm.model.losses(batch)[batch.scored].cpu().double()
        totals += totals.new_tensor([losses.sum().item(), len(losses), patches])
    nats, size, patches = ranks.summed(totals).tolist()
    return Score(nats, int(size), count, int(patches))


def warn_of_drift(name: str, result: Score, trained: float | None) -> None:
    if trained and result.patch_size and not 1 / _DRIFT < result.patch_size / trained < _DRIFT:
        log.warning(
            f"{name}: patches average {result.patch_size:.2f} bytes, against {trained:.2f} in training, "
            "so the model spends a different amount of compute a byte here."
        )
