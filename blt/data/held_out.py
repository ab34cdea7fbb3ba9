"""Mends a split by content whose held-out share is far from the one asked for."""

import numpy as np

from blt.data.store import ByteStore

_ENOUGH_TO_VALIDATE = 4096
_NEAR = (0.7, 1.4)
_ENOUGH_DOCUMENTS = 5  # Held out, on average.


def is_hopeless(train: ByteStore, valid: ByteStore, fraction: float) -> bool:
    expected = fraction * (len(train) + len(valid))
    return len(valid) < min(expected / 10, _ENOUGH_TO_VALIDATE) or len(train) < len(valid) / 2


def split_off_tail(store: ByteStore, fraction: float) -> tuple[ByteStore, ByteStore]:
    cut = int(len(store) * (1 - fraction))
    start = store.document_around(cut).start
    return store.split_at(
        start if store.keeps_whole or cut - start < min(len(store) * fraction, cut) else cut
    )


def rebalanced(train: ByteStore, valid: ByteStore, fraction: float) -> tuple[ByteStore, ByteStore] | None:
    """The end of one side moves to the other. None if the share is near enough, or cannot be brought nearer."""
    wanted = round(fraction * (len(train) + len(valid)))
    if _NEAR[0] * wanted <= len(valid) <= _NEAR[1] * wanted:
        return None
    # Among many documents, a split that survives new ones is worth more. One that dwarfs the rest counts as few.
    sizes = np.diff((train + valid).document_starts()).astype(float)
    if fraction * sizes.sum() ** 2 / np.square(sizes).sum() >= _ENOUGH_DOCUMENTS:
        return None
    if len(valid) < wanted:
        kept, moved = _split_near(train, len(train) - wanted + len(valid), wanted // 4)
        new_train, new_valid = kept, valid + moved
    else:
        kept, moved = _split_near(valid, wanted, wanted // 4)
        new_train, new_valid = train + moved, kept
    is_nearer = abs(len(new_valid) - wanted) < abs(len(valid) - wanted)
    return (new_train, new_valid) if is_nearer and len(new_train) and any(new_valid.documents()) else None


def _split_near(store: ByteStore, position: int, slack: int) -> tuple[ByteStore, ByteStore]:
    """Between two documents, if that is within `slack` or they must stay whole."""
    around = store.document_around(position)
    edge = min(around.start, around.stop, key=lambda edge: abs(edge - position))
    return store.split_at(edge if store.keeps_whole or abs(edge - position) <= slack else position)
