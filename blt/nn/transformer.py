"""A stack of layers, and what it costs."""

from functools import lru_cache

import torch
from torch import Tensor, nn

from blt.errors import require
from blt.nn.config import TransformerConfig
from blt.nn.costs import Activations, UnknownCost
from blt.nn.layers import TensorModule, weights_from
from blt.nn.mixers.attention import Attention
from blt.nn.mixers.base import Mixer, Span
from blt.nn.mixers.convolution import Convolution
from blt.nn.mixers.mamba import Mamba2
from blt.plugins import Plugin, still_applies

MIXERS: dict[str, type[Mixer]] = {"attention": Attention, "convolution": Convolution, "mamba2": Mamba2}


class Transformer(TensorModule):
    layers_in_steps = ("layers",)

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.layers = nn.ModuleList(_layer(config, index) for index in range(config.layers))

    def forward(self, x: Tensor, span: Span) -> Tensor:
        """[n, width] to [n, width]."""
        for layer in self.layers:
            x = layer(x, span)
        return x

    @property
    def mixers(self) -> list[Mixer]:
        return [layer for layer in self.layers if isinstance(layer, Mixer)]


def _layer(config: TransformerConfig, index: int) -> Mixer:
    choice = config.mixer_of(index)
    if isinstance(choice, Plugin):
        layer = choice.build(Mixer, config, index)  # type: ignore[type-abstract]
    else:
        require(choice in MIXERS, f"mixer must be {', '.join(MIXERS)} or {{_target_: …}}, not {choice!r}.")
        layer = MIXERS[choice](config, index)
    if layer.has_feed_forward:
        layer.add_feed_forward_layers()
    return layer


@lru_cache(maxsize=32)
def _mixers_that_answer(config: TransformerConfig, question: str) -> list[Mixer]:
    with weights_from(lambda _: None), torch.random.fork_rng(devices=[]):
        mixers = Transformer(config).mixers
    for mixer in mixers:
        if not still_applies(mixer, question, to="mix"):
            raise UnknownCost(f"{type(mixer).__name__}.{question}")
    return mixers


def stack_flops(config: TransformerConfig, length: float) -> float:
    """Per position, in segments of `length`."""
    feed_forward = 2 * config.ffn_matrices * config.width * config.hidden_width
    mixers = _mixers_that_answer(config, "flops")
    return sum(mixer.flops(length) + feed_forward * mixer.has_feed_forward for mixer in mixers)


def stack_activations(config: TransformerConfig, kept: Activations) -> float:
    """Bytes per position."""
    feed_forward = 4 * config.width + kept.value_bytes * (
        config.width + config.ffn_matrices * config.hidden_width
    )
    each = [
        4 * config.width + kept.value_bytes * mixer.kept_values() + feed_forward * mixer.has_feed_forward
        for mixer in _mixers_that_answer(config, "kept_values")
    ]
    return kept.of_layers(each, 4 * config.width)
