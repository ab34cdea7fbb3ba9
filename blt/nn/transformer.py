"""A stack of layers, what it costs, and what it remembers in generation."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from blt.batch import Segments
from blt.config.plugins import Plugin, import_class
from blt.errors import require
from blt.nn.cache import CacheSize, PrefillRows, StepPositions
from blt.nn.config import Activations, TransformerConfig
from blt.nn.layers import TensorModule, weights_from
from blt.nn.mixers.attention import Attention
from blt.nn.mixers.base import InputHistory, MixContext, Mixer
from blt.nn.mixers.convolution import Convolution
from blt.nn.mixers.mamba import Mamba2

MIXERS: dict[str, type[Mixer]] = {"attention": Attention, "convolution": Convolution, "mamba2": Mamba2}


class Transformer(TensorModule):
    layers_in_steps, runs_on_numpy = ("layers",), True

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(_layer(config, index) for index in range(config.layers))

    def forward(self, x: Tensor, context: MixContext) -> Tensor:
        """[n, width] to [n, width]."""
        for layer in self.layers:
            x = layer(x, context)
        return x

    @property
    def mixers(self) -> list[Mixer]:
        return [layer for layer in self.layers if isinstance(layer, Mixer)]


def mixer_class(choice: str | Plugin) -> type[Mixer]:
    if isinstance(choice, Plugin):
        return import_class(choice.target, Mixer)  # type: ignore[type-abstract]
    require(choice in MIXERS, f"mixer must be {', '.join(MIXERS)} or {{_target_: …}}, not {choice!r}.")
    return MIXERS[choice]


def _layer(config: TransformerConfig, index: int) -> Mixer:
    if isinstance(choice := config.mixer_of(index), Plugin):
        layer = choice.build(Mixer, config, index)  # type: ignore[type-abstract]
    else:
        layer = mixer_class(choice)(config, index)
    if layer.has_feed_forward:
        layer.add_feed_forward_layers()
    return layer


@lru_cache(maxsize=32)
def _mixers(config: TransformerConfig) -> list[Mixer]:
    with weights_from(lambda _: None), torch.random.fork_rng(devices=[]):
        return Transformer(config).mixers


def stack_flops(config: TransformerConfig, length: float) -> float:
    """Per position, in segments of `length`."""
    feed_forward = 2 * config.ffn_matrices * config.width * config.hidden_width
    mixers = _mixers(config)
    return sum(mixer.flops(length) + feed_forward * mixer.has_feed_forward for mixer in mixers)


def stack_activations(config: TransformerConfig, kept: Activations) -> float:
    """Bytes per position."""
    feed_forward = 4 * config.width + kept.value_bytes * (
        config.width + config.ffn_matrices * config.hidden_width
    )
    each = [
        4 * config.width + kept.value_bytes * mixer.kept_values() + feed_forward * mixer.has_feed_forward
        for mixer in _mixers(config)
    ]
    return kept.of_layers(each, 4 * config.width)


class StackCache:
    def __init__(self, stack: Transformer, capacity: CacheSize) -> None:
        self.states = {
            mixer: mixer.state_for(capacity) if mixer.knows_its_layers else InputHistory(mixer, capacity)
            for mixer in stack.mixers
        }
        self._twins = {mixer: capacity.arrays.twin(state) for mixer, state in self.states.items()}

    def prefilling(
        self, rows: Sequence[Sequence[int]], segments: Segments, lengths: Sequence[int] = ()
    ) -> MixContext:
        """For a parallel pass, which replaces what the rows held. They have `lengths`, if not the segments'."""
        prefill_rows = PrefillRows(rows, lengths or segments.lengths)
        return lambda mixer, x: self.states[mixer].fill(x, segments, prefill_rows)

    def at(self, places: StepPositions) -> MixContext:
        shared: dict[str, Any] = {}
        return lambda mixer, x: self._twins[mixer].step(x, places, shared)
