"""A layer of a stack: a mixer, which moves information between positions, and then a feed-forward network."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from blt.batch import Segments
from blt.config.plugins import reset_outdated
from blt.nn.cache import CacheSize, PrefillRows, StepPositions
from blt.nn.config import TransformerConfig, UnknownCost
from blt.nn.kernels.fused import ACTIVATIONS, added_to
from blt.nn.layers import Layer, RMSNorm, linear, unknown_in_steps
from blt.nn.shared_prefix import SharedPrefixes

# What a pass covers: whole segments, or positions that a cache mixes with those that it holds.
MixContext = Segments | Callable[["Mixer", Tensor], Tensor]


class Mixer(Layer, ABC):
    """Subclasses implement `mix`. The norms, the residual stream and the feed-forward network are done here."""

    # The positions that an output depends on, its own included. None stands for the whole segment so far.
    reach: int | None = None
    has_feed_forward: ClassVar[bool] = True
    layers_in_steps = ("attention_norm", "ffn_norm", "gate_up", "down")
    # The layers that `state_for` and `mix_shared` call in a way of their own, and so need to be known.
    layers_in_state: ClassVar[tuple[str, ...]] = ()
    # As on `ModelConfig`. A model has each only if all of its mixers do.
    builds_on_meta: ClassVar[bool] = False
    is_causal: ClassVar[bool] = False
    is_static: ClassVar[bool] = False
    takes_bf16: ClassVar[bool] = False  # Whether its residual stream may be in bf16 when the products are.

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        reset_outdated(cls, Mixer, ("flops", "kept_values", "state_for", "mix_shared"), by=("mix",))
        facts = ("builds_on_meta", "is_causal", "is_static", "takes_bf16")
        reset_outdated(cls, Mixer, facts, by=("__init__", "mix", "forward"))

    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.attention_norm = RMSNorm(config.width, config.norm_eps)

    def add_feed_forward_layers(self) -> None:
        """Called by the stack, so that a layer's weights are listed in the order of their use."""
        config = self.config
        self.ffn_norm = RMSNorm(config.width, config.norm_eps)
        self.gate_up = linear(config.width, (config.ffn_matrices - 1) * config.hidden_width, self.layer)
        self.down = linear(config.hidden_width, config.width, self.layer, config.zero_start)

    @abstractmethod
    def mix(self, x: Tensor, segments: Segments) -> Tensor:
        """[n, width] to [n, width]. Row i may depend only on the rows of its own segment, up to i."""

    def mix_shared(self, x: Tensor, shared: SharedPrefixes) -> Tensor:
        """As `mix`, where segments share their starts."""
        made_of, segments, own = shared.spread(self.reach)
        return self.mix(x[made_of], segments)[own]

    def flops(self, length: float) -> float:
        """Of the matrix products in `mix`, per position, in segments of `length`."""
        raise UnknownCost(f"{type(self).__name__}.flops")

    def kept_values(self) -> float:
        """The values per position that `mix` keeps for the backward pass."""
        raise UnknownCost(f"{type(self).__name__}.kept_values")

    def state_for(self, capacity: CacheSize) -> "MixerState":
        return InputHistory(self, capacity)

    @property
    def knows_its_layers(self) -> bool:
        return not any(unknown_in_steps(self, self.layers_in_state))

    def forward(self, x: Tensor, context: MixContext) -> Tensor:
        normalised = self.attention_norm(x)
        if isinstance(context, SharedPrefixes):
            mix_shared = (type(self) if self.knows_its_layers else Mixer).mix_shared
            return self.add_and_feed_forward(x, mix_shared(self, normalised, context))
        mixed = self.mix(normalised, context) if isinstance(context, Segments) else context(self, normalised)
        return self.add_and_feed_forward(x, mixed)

    def add_and_feed_forward(self, x: Tensor, mixed: Tensor) -> Tensor:
        x = added_to(x, self._dropped(mixed))
        if not self.has_feed_forward:
            return x
        hidden = ACTIVATIONS[self.config.activation](self.gate_up(self.ffn_norm(x)))
        return added_to(x, self._dropped(self.down(hidden)))

    def _dropped(self, update: Tensor) -> Tensor:
        return F.dropout(update, self.config.dropout) if self.training and self.config.dropout else update


class MixerState(Protocol):
    """What a mixer remembers in generation. Both methods return what `mix` would for their positions."""

    def fill(self, x: Tensor, segments: Segments, prefill_rows: PrefillRows) -> Tensor: ...

    def step(self, x: Tensor, at: StepPositions, shared: dict[str, Any]) -> Tensor:
        """In `shared`, one layer leaves what it has worked out from `at` for the others of its stack."""


class InputHistory:
    """Right for any mixer: keeps its inputs, and mixes those within its reach again."""

    def __init__(self, mixer: Mixer, capacity: CacheSize) -> None:
        self.mixer = mixer
        self.inputs = mixer.attention_norm.weight.new_zeros(
            capacity.rows, capacity.ring(mixer.reach), mixer.config.width
        )

    def fill(self, x: Tensor, segments: Segments, prefill_rows: PrefillRows) -> Tensor:
        prefill_rows.store(self.inputs, x)
        return self.mixer.mix(x, segments)

    def step(self, x: Tensor, at: StepPositions, shared: dict[str, Any]) -> Tensor:
        count, size = len(x), self.inputs.shape[1]
        self.inputs[at.rows, at.entries % size] = x
        # All segments are equally long. What follows the new position in a short one cannot affect it.
        length = min(self.mixer.reach or size, size, at.used)
        places, starts = (
            torch.arange(length, device=x.device),
            torch.arange(count + 1, device=x.device) * length,
        )
        newest = at.positions.clamp(max=length - 1)
        seen = self.inputs[at.rows[:, None], ((at.entries - newest)[:, None] + places) % size]
        segments = Segments((length,) * count, starts.int(), places.repeat(count))
        return self.mixer.mix(seen.flatten(0, 1), segments)[starts[:-1] + newest]
