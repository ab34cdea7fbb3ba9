"""What a classifier or a tagger makes of given text."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from blt.batch import Batch, to_bytes
from blt.data.labels import of_bytes, of_words
from blt.data.windows import BATCH_BYTES, window_batches
from blt.documents import Document, Label, Labelled
from blt.errors import GIVES_NAN, BLTError, require
from blt.models.base import Model, evaluating
from blt.models.label_head import LabelHead, label_head_of


def required_head(model: Model) -> LabelHead:
    if (head := label_head_of(model)) is None:
        raise BLTError("This model gives no labels. Train it with objective=classify or objective=tag.")
    require(head.names, "This model has no labels yet, since they come from its training data.")
    return head


@torch.no_grad()
def predictions(
    model: Model, prepare: Callable[[Batch], Batch], texts: Sequence[Any], probabilities: bool
) -> list[Any]:
    head, context = required_head(model), model.config.context
    documents = [_to_label(each, head) for each in texts]
    longest = max((len(each.data) for each in documents), default=0)
    require(
        longest < context,
        f"A text has {longest:,} bytes, and the model's context holds {context - 1:,}. "
        f"Shorten it, or load the model with context={longest // 2 * 2 + 2}.",
    )
    found = [torch.empty(0, len(head.names))]
    for batch in map(
        prepare, window_batches((each for each in documents if each.labels), context, BATCH_BYTES)
    ):
        with evaluating(model):
            found.append(head.logits(model.run(batch, with_states=True), batch).softmax(-1).cpu())
    require(
        not any(each.isnan().any() for each in found),
        GIVES_NAN,
    )
    results = []
    for text, document, own in zip(
        texts, documents, torch.cat(found).split([len(each.labels) for each in documents]), strict=True
    ):
        own = _in_the_units_asked_for(own, text, document, head)
        labels: list[Any] = [head.names[each] for each in own.argmax(1).tolist()]
        if probabilities:
            labels = [
                dict(sorted(zip(head.names, each, strict=True), key=lambda item: -item[1]))
                for each in own.tolist()
            ]
        results.append(labels[0] if head.unit == "text" else labels)
    return results


def _to_label(text: Any, head: LabelHead) -> Document:
    """With the spans that the head was trained on."""
    is_words = isinstance(text, list | tuple) and head.unit != "text"
    words = [*map(to_bytes, text)] if is_words else [to_bytes(text)]
    if head.unit == "byte":
        return of_bytes(data := b" ".join(words), [""] * len(data))
    if is_words or head.unit == "text":
        return of_words(words, [""] * len(words))
    spans = [each.span() for each in re.finditer(rb"\S+", words[0])] or [(0, 0)]
    return Labelled.of(words[0], [Label(start, stop, "") for start, stop in spans])


def _in_the_units_asked_for(chances: Tensor, text: Any, document: Document, head: LabelHead) -> Tensor:
    """A word takes the mean of its bytes. A byte takes what its word has, or the word before."""
    if isinstance(text, list | tuple) and head.unit == "byte" and text:
        words = of_words([*map(to_bytes, text)], [""] * len(text)).labels
        require(all(start < stop for start, stop, _ in words), "A word cannot be empty.")
        return torch.stack([chances[start:stop].mean(0) for start, stop, _ in words])
    if not isinstance(text, list | tuple) and head.unit == "word":
        starts = torch.tensor([each.start for each in document.labels[1:]])
        return chances[torch.searchsorted(starts, torch.arange(len(document.data)), right=True)]
    return chances
