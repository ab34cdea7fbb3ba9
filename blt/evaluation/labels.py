"""Accuracy, macro F1 and MCC, from the counts of a confusion matrix."""

import logging
from collections import Counter
from collections.abc import Collection

import torch

from blt.data.records import listing
from blt.data.store import ByteStore
from blt.errors import require
from blt.models.label_head import LABEL_SCORES

log = logging.getLogger(__name__)

# By the true label and the predicted one.
Confusion = Counter[tuple[str, str]]


def names_in(confusion: Confusion) -> list[str]:
    return sorted({name for pair in confusion for name in pair})


def label_metrics(confusion: Confusion) -> dict[str, float]:
    """F1 is averaged over the labels that are true or predicted at least once."""
    from torchmetrics.functional import classification

    classes = {name: index for index, name in enumerate(names_in(confusion))}
    pairs = torch.tensor([[classes[name] for name in pair] for pair in confusion])
    true, predicted = pairs.repeat_interleave(torch.tensor([*confusion.values()]), 0).T
    arguments = predicted, true, max(len(classes), 2)
    values = (
        classification.multiclass_accuracy(*arguments, average="micro"),
        classification.multiclass_f1_score(*arguments, average="macro"),
        classification.multiclass_matthews_corrcoef(*arguments),
    )
    return dict(zip(LABEL_SCORES, map(float, values), strict=True))


def check_labels(name: str, store: ByteStore, known: Collection[str], unit: str) -> None:
    """Of text that is to be scored."""
    require(
        store.label_units == {unit},
        f"{name} has a label for each {' or '.join(sorted(store.label_units))}, and the model for each {unit}.",
    )
    unknown = [each for each in store.label_names if each not in known]
    require(
        len(unknown) < len(store.label_names),
        f"The model has none of the labels of {name}, such as {listing(unknown[:5])}. It has {listing(list(known)[:5])}.",
    )
    if unknown:
        log.warning(
            f"Warning: {name} has labels that the model lacks, which count as errors: {listing(unknown)}."
        )
