"""The shape of a stack of layers, and the terms in which its cost is counted."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import PlainValidator

from blt.config.plugins import Plugin
from blt.errors import require, require_at_most, require_positive

WIDEST = 2**17
DEEPEST = 1024


def _mixers(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_mixers, value))
    return value if isinstance(value, str) else Plugin.of(value)


# A built-in mixer's name or a user's class, or a pattern of them that repeats over the layers.
Mixers = Annotated[str | Plugin | tuple[str | Plugin, ...], PlainValidator(_mixers)]


@dataclass(frozen=True)
class RopeScaling:
    """Slows the rotation by `factor`: all of it, or as Llama 3 does, only the long wavelengths."""

    factor: float
    original_context: int | None = None
    low_frequency_factor: float = 1.0
    high_frequency_factor: float = 4.0

    def __post_init__(self) -> None:
        require_positive(self, "factor", "original_context")
        require(
            self.high_frequency_factor > self.low_frequency_factor,
            "high_frequency_factor must exceed low_frequency_factor",
        )


@dataclass(frozen=True)
class TransformerConfig:
    layers: int
    width: int
    heads: int
    kv_heads: int | None = None  # Fewer than `heads` gives grouped-query attention.
    window: int | None = None  # Positions in view, the current one included.
    ffn_width: int | None = None  # By default 8/3 of the width (4 under ReLU²), up to a multiple of the next.
    ffn_multiple: int = 256
    rope_theta: float = 500_000.0
    rope_scaling: RopeScaling | None = None
    norm_eps: float = 1e-5
    mixer: Mixers = "attention"
    dropout: float = 0.0  # Of what each mixer and feed-forward network adds to the residual stream.
    qk_norm: bool = False  # Scales each head's queries and keys to a root mean square of 1.
    zero_start: bool = False  # The projections into the residual stream start at zero.
    head_size: int | None = None  # By default width / heads.
    qkv_bias: bool = False
    qk_gain: bool = False  # A learned gain for each channel, after `qk_norm`.
    rope_halves: bool = False  # RoPE pairs the halves of a head, as transformers does, and not neighbours.
    activation: Literal["swiglu", "relu2"] = "swiglu"
    taps: int = 4  # Of the convolution, and of that within Mamba-2.
    state_size: int = 128  # Mamba-2's, for each of its channels.

    def __post_init__(self) -> None:
        require_positive(self, "layers", "width", "heads", "kv_heads", "window", "head_size")
        require_positive(self, "ffn_width", "ffn_multiple", "rope_theta", "norm_eps", "taps", "state_size")
        require_at_most(self, layers=DEEPEST, width=WIDEST, ffn_width=8 * WIDEST, ffn_multiple=WIDEST)
        require_at_most(self, heads=WIDEST, head_size=WIDEST, taps=1024, state_size=WIDEST)
        require(0 <= self.dropout < 1, f"dropout must be at least 0 and below 1, not {self.dropout}")
        require(self.mixer, "mixer cannot be an empty list")
        require(self.qk_norm or not self.qk_gain, "qk_gain needs qk_norm")
        require(
            self.head_size or self.width % self.heads == 0,
            f"heads ({self.heads}) must divide width ({self.width})",
        )
        require(self.head_width % 2 == 0, f"width / heads must be even for RoPE, not {self.head_width}")
        require(
            self.heads % self.key_heads == 0, f"kv_heads ({self.kv_heads}) must divide heads ({self.heads})"
        )

    def mixer_of(self, layer: int) -> str | Plugin:
        return self.mixer[layer % len(self.mixer)] if isinstance(self.mixer, tuple) else self.mixer

    @property
    def head_width(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_width

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def key_width(self) -> int:
        return self.key_heads * self.head_width

    @property
    def ffn_matrices(self) -> int:
        """SwiGLU has a gate beside the two projections."""
        return 3 if self.activation == "swiglu" else 2

    @property
    def hidden_width(self) -> int:
        return (
            self.ffn_width
            or -(-(8 * self.width // self.ffn_matrices) // self.ffn_multiple) * self.ffn_multiple
        )


class UnknownCost(Exception):
    """Some part of a model does not say what it costs. The message names the method that would."""


def mean_keys(length: float, window: int | None) -> float:
    """Keys in view of the average position in a causal segment."""
    seen = min(window or length, length)
    return (seen * (seen + 1) / 2 + (length - seen) * seen) / length


@dataclass(frozen=True)
class Activations:
    """How training keeps the values that the backward pass needs."""

    value_bytes: (
        int  # 2 under bf16. The residual streams always count as fp32, as a CPU's norms keep them so.
    )
    checkpointing: bool

    def of_layers(self, each: list[float], inputs: float) -> float:
        """Bytes per position, from what each layer keeps and the size of a layer's inputs."""
        return len(each) * inputs + max(each, default=0) if self.checkpointing else sum(each)

    def of_logits(self, vocab_size: int) -> float:
        return 3 * 4 * vocab_size
