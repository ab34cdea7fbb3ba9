"""What a forward pass gives: logits, loss terms, patches and states."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from blt.batch import PatchLayout


@dataclass(frozen=True)
class Term:
    """A loss term. A step minimises `weight · total / count`, each summed over its passes and ranks."""

    total: Tensor
    count: Tensor | float | None = None  # By default, the batch's scored targets.
    weight: float = 1.0


@dataclass(frozen=True)
class Output:
    """What `forward` returns if it has more to say than its logits."""

    logits: Tensor  # [n, vocab]
    terms: Mapping[str, Term] = field(default_factory=dict)  # Added to the loss, never to bits per byte.
    layouts: tuple[PatchLayout, ...] = ()  # The patches that it used, finest first. By default the batch's.
    # "bytes" and "encoder": [n, width]; "patches": [slots, width]; "patch_scores": [n]
    states: Mapping[str, Tensor] = field(default_factory=dict)
    losses: Tensor = field(default_factory=lambda: torch.empty(0))  # [n], in nats. `Model.run` fills it in.
