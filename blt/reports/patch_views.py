"""What the viewer shows: one text under several schemes, or one scheme over a corpus."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import regex
import torch

from blt.batch import Batch
from blt.data.windows import BATCH_BYTES, window_batches
from blt.documents import Document
from blt.inference.language_model import LanguageModel
from blt.inference.scoring import split_into_patches
from blt.io.console import legible
from blt.patching.base import Patcher, cuts_of


@dataclass(frozen=True)
class Scheme:
    name: str
    patcher: Patcher
    context: int
    device: torch.device

    @classmethod
    def all_of(cls, name: str, lm: LanguageModel) -> list[Self]:
        """A model's patches, and those of its second stage if it has one."""
        rest = lm.model.config.context, lm.model.device
        inner = range(1, len(lm.model.config.patch_targets))
        return [
            cls(name, lm.patcher or cuts_of(lm.model, lm.prepare), *rest),
            *(
                cls(f"{name}, stage {depth + 1}", cuts_of(lm.model, lm.prepare, depth), *rest)
                for depth in inner
            ),
        ]

    def patches(self, data: bytes) -> list[bytes]:
        return split_into_patches(data, self.patcher, self.context, self.device)

    def batches(self, documents: Iterable[Document]) -> list[Batch]:
        """With their entropies, if the scheme uses any."""
        batches = (batch.to(self.device) for batch in window_batches(documents, self.context, BATCH_BYTES))
        return [replace(batch, entropies=self.patcher.shown_entropies(batch)) for batch in batches]


@dataclass(frozen=True)
class TextView:
    data: bytes
    patches: dict[str, list[bytes]]  # By scheme.
    entropies: list[float] | None = None  # Of the prediction of each byte, by the first scheme that has any.
    threshold: float | None = None  # Where it is a level that entropy is compared with.
    entropy_scheme: str | None = None

    @classmethod
    def of(cls, data: bytes, schemes: list[Scheme]) -> Self:
        patches = {}
        for scheme in schemes:
            for name, cuts in scheme.patcher.related_cuts(data).items():
                patches[f"{scheme.name}, {name}"] = cuts
            patches[scheme.name] = scheme.patches(data)
        for scheme in schemes:
            batches = scheme.batches([Document(data)])
            if found := [each.entropies[each.scored] for each in batches if each.entropies is not None]:
                entropies = torch.cat(found).tolist()
                return cls(data, patches, entropies, scheme.patcher.entropy_level(), scheme.name)
        return cls(data, patches)

    def characters(self) -> list[tuple[int, int, str]]:
        """(start, stop, text) of each character as a reader sees it: a letter together with its marks."""
        texts = regex.findall(r"\X", self.data.decode(errors="surrogateescape"))
        edges = accumulate((len(text.encode(errors="surrogateescape")) for text in texts), initial=0)
        return [(start, stop, text) for (start, stop), text in zip(pairwise(edges), texts, strict=True)]

    def as_json(self) -> dict[str, Any]:
        schemes = {
            name: {
                "patch_size": len(self.data) / len(patches),
                "lengths": [len(patch) for patch in patches],
                "patches": [legible(patch) for patch in patches],
            }
            for name, patches in self.patches.items()
        }
        return {
            "bytes": len(self.data),
            "schemes": schemes,
            "entropies": self.entropies,
            "threshold": self.threshold,
        }


@dataclass(frozen=True)
class CorpusView:
    histograms: dict[str, Counter[int]]  # By scheme: how many patches have each length.
    curves: dict[str, list[tuple[float, float]]]  # By entropy scheme: (threshold, patch size).
    # Of a mixture, by source: each scheme's patch size, and the model's bits per byte and per character.
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, documents: list[bytes], schemes: list[Scheme]) -> Self:
        histograms, curves = {}, {}
        for scheme in schemes:
            histograms[scheme.name] = Counter(
                len(patch) for data in documents for patch in scheme.patches(data)
            )
            if scheme.patcher.thresholds_to_plot():
                curves[scheme.name] = _curve(scheme.patcher, scheme.batches(map(Document, documents)))
        return cls(histograms, curves)

    def patch_size(self, scheme: str) -> float:
        histogram = self.histograms[scheme]
        return sum(length * count for length, count in histogram.items()) / histogram.total()

    def as_json(self) -> dict[str, Any]:
        schemes = {
            name: {
                "patch_size": self.patch_size(name),
                "histogram": dict(sorted(histogram.items())),
                "patch_size_by_threshold": self.curves.get(name),
            }
            for name, histogram in self.histograms.items()
        }
        return {"schemes": schemes} | ({"sources": self.sources} if self.sources else {})

    def source_table(self) -> tuple[list[str], list[list[Any]]]:
        scores = (
            {"bpb": "bits per byte", "bpc": "bits per character"}
            if "bpb" in next(iter(self.sources.values()))
            else {}
        )
        columns = ["source", *(f"patch size: {name}" for name in self.histograms), *scores.values()]
        return columns, [
            [name, *each["patch_size"].values(), *map(each.get, scores)]
            for name, each in self.sources.items()
        ]


def _curve(patcher: Patcher, batches: list[Batch]) -> list[tuple[float, float]]:
    size = sum(int(batch.scored.sum()) for batch in batches)
    curve = []
    for threshold in patcher.thresholds_to_plot():
        variant = patcher.with_threshold(threshold)
        curve.append((threshold, size / sum(int(variant(batch)[batch.scored].sum()) for batch in batches)))
    return curve
