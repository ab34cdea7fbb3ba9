"""What training minimises."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import ClassVar

import torch.nn.functional as F
from torch import nn

from blt.batch import Batch
from blt.errors import require
from blt.models.output import Output, Term
from blt.nn.config import UnknownCost


class Objective(nn.Module):
    """The loss of the next byte, and the model's own terms. Subclasses change `forward`.

    It may hold frozen modules, such as a teacher. They follow the model's device, and are never saved.
    """

    __call__: Callable[..., Mapping[str, Term]]

    # Whether `forward` reads `output.states`.
    reads_states: ClassVar[bool] = False

    def forward(self, output: Output, batch: Batch) -> dict[str, Term]:
        return {"next_byte": Term((output.losses * batch.scored).sum()), **output.terms}

    def flops_per_byte(self) -> float:
        """What it adds to a training step."""
        if next(self.parameters(), None) is not None:
            raise UnknownCost(f"{type(self).__name__}.flops_per_byte")
        return 0.0


class Tempered(Objective):
    """Leaves the model less sure than its training text would make it, as if it were read at `temperature`."""

    def __init__(self, temperature: float) -> None:
        super().__init__()
        require(
            isinstance(temperature, int | float) and 0 < temperature < math.inf,
            f"objective.temperature must be a number above 0, not {temperature!r}.",
        )
        self.temperature = temperature

    def forward(self, output: Output, batch: Batch) -> dict[str, Term]:
        # The sharpened logits fit the text, so the model's own come out softer by the same factor.
        losses = F.cross_entropy(output.logits.float() * self.temperature, batch.targets, reduction="none")
        return super().forward(replace(output, losses=losses), batch)


class HeadLoss(Objective):
    """The loss of the model's task head, with a share of that of the next byte."""

    def __init__(self, next_byte_weight: float = 0.0) -> None:
        super().__init__()
        require(
            isinstance(next_byte_weight, int | float) and 0 <= next_byte_weight < math.inf,
            f"objective.next_byte_weight must be a number, 0 or more, not {next_byte_weight!r}.",
        )
        self.next_byte_weight = next_byte_weight

    def forward(self, output: Output, batch: Batch) -> dict[str, Term]:
        terms = super().forward(output, batch)
        require(len(terms) > 1, "This objective needs a model with a task head, which only blt.train adds.")
        return terms | {"next_byte": replace(terms["next_byte"], weight=self.next_byte_weight)}


def check_frozen(objective: Objective) -> None:
    trained = [name for name, weight in objective.named_parameters() if weight.requires_grad]
    require(
        not trained,
        f"{type(objective).__name__} has the weight {next(iter(trained), '')}, which would be neither trained "
        "nor saved. Move it to the model, or freeze it with requires_grad_(False).",
    )
