"""A layer of a stack: a mixer, which moves information between positions, and then a feed-forward network."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import Segments
from blt.nn.config import TransformerConfig
from blt.nn.costs import UnknownCost
from blt.nn.fused import swiglu
from blt.nn.layers import Layer, RMSNorm, linear

# What a pass covers: whole segments, or positions that a cache mixes with those that it holds.
Span = Segments | Callable[["Mixer", Tensor], Tensor]


class Mixer(Layer, ABC):
    """Subclasses implement `mix`. The norms, the residual stream and the feed-forward network are done here."""

    # The positions that an output depends on, its own included. None stands for the whole segment so far.
    reach: int | None = None
    has_feed_forward: ClassVar[bool] = True
    compiled_methods: ClassVar[tuple[str, ...]] = ("normalise", "add_and_feed_forward")

    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.attention_norm = RMSNorm(config.width, config.norm_eps)

    def add_feed_forward_layers(self) -> None:
        """Called by the stack, so that a layer's weights are listed in the order of their use."""
        config = self.config
        self.ffn_norm = RMSNorm(config.width, config.norm_eps)
        self.gate_up = linear(config.width, 2 * config.hidden_width, self.layer)
        self.down = linear(config.hidden_width, config.width, self.layer, config.zero_start)

    @abstractmethod
    def mix(self, x: Tensor, segments: Segments) -> Tensor:
        """[n, width] to [n, width]. Row i may depend only on the rows of its own segment, up to i."""

    def flops(self, length: float) -> float:
        """Of the matrix products in `mix`, per position, in segments of `length`."""
        raise UnknownCost(f"{type(self).__name__}.flops")

    def kept_values(self) -> float:
        """The values per position that `mix` keeps for the backward pass."""
        raise UnknownCost(f"{type(self).__name__}.kept_values")

    def new_state(self, rows: int, capacity: int, slack: int) -> "MixerState":
        """For generating `rows` sequences of up to `capacity` positions, of which `slack` may be taken back."""
        return InputHistory(self, rows, capacity)

    def forward(self, x: Tensor, span: Span) -> Tensor:
        normalised = self.normalise(x)
        mixed = self.mix(normalised, span) if isinstance(span, Segments) else span(self, normalised)
        return self.add_and_feed_forward(x, mixed)

    def normalise(self, x: Tensor) -> Tensor:
        return self.attention_norm(x)

    def add_and_feed_forward(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = x + self._dropped(mixed)
        return (
            x + self._dropped(self.down(swiglu(self.gate_up(self.ffn_norm(x)))))
            if self.has_feed_forward
            else x
        )

    def _dropped(self, update: Tensor) -> Tensor:
        return F.dropout(update, self.config.dropout) if self.training and self.config.dropout else update


@dataclass(frozen=True)
class Step:
    """`count` more positions on each of `rows` (ascending), laid out row by row."""

    rows: Sequence[int]
    lengths: list[int]  # Of those rows, before the step.
    count: int
    positions: list[list[int]] | None  # Within their segments, where a row holds several.
    derived: dict[object, Any] = field(default_factory=dict)  # Worked out by one layer for the others.


class MixerState(Protocol):
    """What a mixer remembers in generation. Both methods return what `mix` would for their positions."""

    def fill(self, row: int, x: Tensor, segments: Segments) -> Tensor: ...

    def extend(self, x: Tensor, step: Step) -> Tensor: ...


class InputHistory:
    """Right for any mixer: keeps its inputs, and mixes those within its reach again."""

    def __init__(self, mixer: Mixer, rows: int, capacity: int) -> None:
        self.mixer = mixer
        self.inputs = mixer.attention_norm.weight.new_empty(rows, capacity, mixer.config.width)

    def fill(self, row: int, x: Tensor, segments: Segments) -> Tensor:
        self.inputs[row, : len(x)] = x
        return self.mixer.mix(x, segments)

    def extend(self, x: Tensor, step: Step) -> Tensor:
        views = []
        for index, (row, length) in enumerate(zip(step.rows, step.lengths, strict=True)):
            self.inputs[row, length : length + step.count] = x[index * step.count :][: step.count]
            for offset, entry in enumerate(range(length, length + step.count)):
                seen = 1 + (step.positions[index][offset] if step.positions else entry)
                views.append(self.inputs[row, entry + 1 - min(seen, self.mixer.reach or seen) : entry + 1])
        segments = Segments.of([len(view) for view in views], x.device)
        return self.mixer.mix(torch.cat(views), segments)[segments.offsets[1:] - 1]
