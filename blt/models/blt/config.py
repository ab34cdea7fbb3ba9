"""BLT's sizes and ablations, and the FLOPs and activation memory that follow from them."""

from dataclasses import dataclass, field
from typing import Literal

from blt.batch import VOCAB_SIZE
from blt.errors import require, require_at_most, require_positive
from blt.models.base import ModelConfig
from blt.nn.config import Activations, TransformerConfig
from blt.nn.hash_embedding import NgramConfig
from blt.nn.transformer import stack_activations, stack_flops


@dataclass(frozen=True)
class CrossAttentionConfig:
    encoder: Literal["none", "last", "all"] = "last"
    decoder: Literal["none", "first", "all"] = "all"
    k: int = 2  # Queries per patch in the encoder, and keys per patch in the decoder.
    heads: int | None = None  # By default, as many as the encoder's self-attention.
    residual_scale: float = 1.0  # The paper has x + attention; the released models have 2x + attention.

    def __post_init__(self) -> None:
        require_positive(self, "k", "heads", "residual_scale")
        require_at_most(self, k=1024)


@dataclass(frozen=True, kw_only=True)
class BLTSizes(ModelConfig):
    encoder: TransformerConfig
    latent: TransformerConfig
    decoder: TransformerConfig
    ngrams: NgramConfig = field(default_factory=NgramConfig)
    cross_attention: CrossAttentionConfig = field(default_factory=CrossAttentionConfig)
    pooling: Literal["max", "mean", "learned"] = "max"

    def __post_init__(self) -> None:
        super().__post_init__()
        width = self.encoder.width
        require(
            self.decoder.width == width,
            f"decoder.width ({self.decoder.width}) must equal encoder.width ({width})",
        )
        require(
            width % self.cross_heads == 0,
            f"cross_attention.heads ({self.cross_heads}) must divide encoder.width ({width})",
        )
        require(
            self.pooling != "learned" or self.encoder_cross_layers,
            "pooling=learned gives queries only, so it needs cross_attention.encoder=last or all",
        )

    @property
    def cross_heads(self) -> int:
        return self.cross_attention.heads or self.encoder.heads

    @property
    def cross_attention_sizes(self) -> tuple[int, int, float, float]:
        return (
            self.encoder.width,
            self.cross_heads,
            self.encoder.norm_eps,
            self.cross_attention.residual_scale,
        )

    @property
    def encoder_cross_layers(self) -> int:
        return {"none": 0, "last": 1, "all": self.encoder.layers}[self.cross_attention.encoder]

    @property
    def decoder_cross_layers(self) -> int:
        return {"none": 0, "first": 1, "all": self.decoder.layers}[self.cross_attention.decoder]

    @property
    def encoded_width(self) -> int:
        """Of a patch as it leaves the encoder."""
        return self.encoder.width * self.cross_attention.k if self.encoder_cross_layers else self.latent.width

    @property
    def decoded_width(self) -> int:
        """Of a patch as the decoder reads it."""
        return self.decoder.width * (self.cross_attention.k if self.decoder_cross_layers else 1)


def flops_per_byte(config: BLTSizes, patch_size: float) -> float:
    width, k = config.encoder.width, config.cross_attention.k
    cross_attentions = config.encoder_cross_layers + config.decoder_cross_layers
    # Whichever its direction, a cross-attention has two square projections on each side.
    per_byte = (
        stack_flops(config.encoder, config.context)
        + stack_flops(config.decoder, config.context)
        + cross_attentions * (4 * width**2 + 4 * width * k)
        + 2 * width * VOCAB_SIZE
    )
    per_patch = (
        stack_flops(config.latent, config.context / patch_size)
        + cross_attentions * 4 * width**2 * k
        + 2 * width * config.encoded_width * (config.pooling != "learned")
        + 2 * config.encoded_width * config.latent.width * (config.encoded_width != config.latent.width)
        + 2 * config.latent.width * config.decoded_width
    )
    return per_byte + per_patch / patch_size


def paper_flops_per_byte(config: BLTSizes, patch_size: float) -> float:
    """Forward FLOPs by the paper's formula, which assumes a 4× feed-forward and half-full windows."""
    width, k, p = config.encoder.width, config.cross_attention.k, patch_size

    def layers(count: int, h: int, keys: float, ratio: float) -> float:
        return count * (2 * h * (keys + 1) + (4 * ratio + 4) * h**2)

    def transformer(stack: TransformerConfig, keys: float) -> float:
        return 16 * stack.layers * stack.width**2 + layers(stack.layers, stack.width, keys, 1)

    return (
        transformer(config.latent, config.context / p) / p
        + transformer(config.encoder, config.encoder.window or config.context)
        + transformer(config.decoder, config.decoder.window or config.context)
        + 2 * width * 256
        + layers(config.encoder_cross_layers, width, p, p / k) * k / p
        + layers(config.decoder_cross_layers, width, k, k / p)
    )


def activation_bytes(config: BLTSizes, patch_size: float, kept: Activations) -> float:
    width, k, size = config.encoder.width, config.cross_attention.k, kept.value_bytes
    patch_side = (8 + 3 * size) * k / patch_size
    cross_attentions = [width * (8 + size * (2 + 2 * k) + patch_side)] * (
        config.encoder_cross_layers + config.decoder_cross_layers
    )
    return (
        kept.of_logits(VOCAB_SIZE)
        + stack_activations(config.encoder, kept)
        + stack_activations(config.decoder, kept)
        + stack_activations(config.latent, kept) / patch_size
        + kept.of_layers(cross_attentions, width * (4 + patch_side))
    )
