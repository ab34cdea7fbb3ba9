"""The head of classifiers and taggers. It pools the model's states, and n-grams of its own, over each labelled span."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import BYTE_OFFSET, Batch, Labels, to_device
from blt.documents import LabelUnit
from blt.errors import require
from blt.models.base import Model
from blt.models.head import TaskHead
from blt.models.output import Output, Term
from blt.nn.hash_embedding import NgramConfig, ngram_hashes
from blt.nn.int8 import summed_entries
from blt.nn.kernels.by_patch import sum_by_patch
from blt.nn.layers import Bias, embedding, linear

LABEL_SCORES = {"accuracy": "accuracy", "macro_f1": "macro F1", "mcc": "MCC"}  # With their titles.
_NEIGHBOURS = {"text": 0, "word": 1, "byte": 8}
_NGRAM_SIZES, _NGRAM_WIDTH = (1, 2, 3, 4, 5), 64
# Of the states and the n-grams, which sets how fast each learns. With one label a text, states soon learn it by heart.
_GAINS = {"text": (0.3, 8), "word": (1, 2), "byte": (1, 2)}
_SPACE = BYTE_OFFSET + ord(" ")


class LabelHead(TaskHead):
    def __init__(
        self,
        width: int,
        names: Sequence[str] = (),
        unit: LabelUnit = "text",
        neighbours: int | None = None,
        ngram_rows: int = 65_521,
        smoothing: float = 0.1,
    ) -> None:
        """Training takes `names` and `unit` from the data. A tagger reads so many `neighbours` on either side."""
        super().__init__()
        require(unit in _NEIGHBOURS, f"model.task_head.unit must be text, word or byte, not {unit!r}.")
        neighbours = _NEIGHBOURS[unit] if neighbours is None else neighbours
        for key, value, kind, most in (
            ("neighbours", neighbours, int, 64),
            ("ngram_rows", ngram_rows, int, 2**28),
            ("smoothing", smoothing, int | float, 0.9),
        ):
            require(
                isinstance(value, kind) and 0 <= value <= most,
                f"model.task_head.{key} must be 0 to {most:,}, not {value!r}.",
            )
        self.names, self.unit, self.neighbours, self.smoothing = tuple(names), unit, neighbours, smoothing
        self.ngrams = NgramConfig(_NGRAM_SIZES, ngram_rows) if ngram_rows else None
        if self.ngrams:
            self.table = embedding(ngram_rows, _NGRAM_WIDTH, zero=True)
        features = (width + _NGRAM_WIDTH * bool(ngram_rows)) * (2 * neighbours + 1 + (unit != "text"))
        self.out, self.bias = linear(features, len(names) or 1), Bias(len(names) or 1)
        self._classes = {name: index for index, name in enumerate(names)}

    def forward(self, output: Output, batch: Batch) -> dict[str, Term]:
        names = batch.labels.names if batch.labels else ()
        targets = to_device(
            torch.tensor([self._classes[name] for name in names], dtype=torch.int64), batch.inputs.device
        )
        logits = self.logits(output, batch)
        total = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=self.smoothing)
        return {"labels": Term(total, len(names))}

    def logits(self, output: Output, batch: Batch) -> Tensor:
        """[labels, names]. A span has the positions that predict its bytes, and the one that has read them all."""
        spans = batch.labels or Labels.of((), len(batch)).to(batch.inputs.device)  # A filler has none.
        count, parts = len(spans.names), [output.states["bytes"].float(), *self._ngrams(batch)]
        sizes = (spans.stops - spans.starts + 1)[:, None]
        ends = [each.index_select(0, spans.stops) for each in parts]
        sums = [
            sum_by_patch(each, spans.own, count + 1)[:count] + end
            for each, end in zip(parts, ends, strict=True)
        ]
        pooled = self._features([each * sizes**-0.5 for each in sums])
        segment = batch.segments.starts.cumsum(0)[spans.stops]
        around = (
            pooled.roll(shift, 0) * _is_within(segment, shift)[:, None]
            for shift in range(-self.neighbours, self.neighbours + 1)
        )
        own_ends = [] if self.unit == "text" else [self._features(ends)]
        return self.bias(self.out(torch.cat([*own_ends, *around], 1)).float())

    def _features(self, parts: list[Tensor]) -> Tensor:
        states, *ngrams = map(_bounded, parts)
        return torch.cat([states * _GAINS[self.unit][0], *ngrams], 1) if ngrams else states

    def _ngrams(self, batch: Batch) -> list[Tensor]:
        """Those that end with each target. So a word's last position has its ending, and the space after it."""
        if not self.ngrams:
            return []
        ids = batch.targets.masked_fill(batch.targets < BYTE_OFFSET, _SPACE)
        if self.unit == "text":  # Case tells much about a word, and little about a text.
            ids = ids + 32 * ((ids >= BYTE_OFFSET + ord("A")) & (ids <= BYTE_OFFSET + ord("Z")))
        rows = ngram_hashes(batch.segments.recent(ids, self.ngrams.longest), self.ngrams)
        return [_GAINS[self.unit][1] * summed_entries(self.table, rows.T).float()]


def _bounded(x: Tensor) -> Tensor:
    """So that neither a text's length nor the scale of a pretrained model's states matters."""
    return x * (1 + x.square().mean(1, keepdim=True) / 4).rsqrt()


def _is_within(segment: Tensor, shift: int) -> Tensor:
    source = torch.arange(len(segment), device=segment.device) - shift
    return (segment.roll(shift) == segment) & (source >= 0) & (source < len(segment))


def label_head_of(model: Model) -> LabelHead | None:
    return model.task_head if isinstance(model.task_head, LabelHead) else None
