"""BLT's sizes and ablations, and the FLOPs that follow from them."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Literal

from blt.batch import VOCAB_SIZE
from blt.errors import require, require_positive
from blt.models.base import ModelConfig
from blt.models.flops import transformer_flops
from blt.nn.config import TransformerConfig
from blt.nn.hash_embedding import NgramConfig

if TYPE_CHECKING:
    from blt.models.blt import BLT


@dataclass(frozen=True)
class CrossAttentionConfig:
    encoder: Literal["none", "last", "all"] = "last"
    decoder: Literal["none", "first", "all"] = "all"
    k: int = 2  # Queries a patch in the encoder, keys a patch in the decoder.
    heads: int | None = None  # By default, as many as the encoder's self-attention.
    residual_scale: float = 1.0  # The paper has x + attention; the released models have 2x + attention.

    def __post_init__(self) -> None:
        require_positive(self, "k", "heads", "residual_scale")


@dataclass(frozen=True, kw_only=True)
class BLTConfig(ModelConfig):
    kind: str = "blt"
    encoder: TransformerConfig
    latent: TransformerConfig
    decoder: TransformerConfig
    ngrams: NgramConfig = field(default_factory=NgramConfig)
    cross_attention: CrossAttentionConfig = field(default_factory=CrossAttentionConfig)
    pooling: Literal["max", "mean", "learned"] = "max"

    needs_patches: ClassVar[bool] = True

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

    def build(self) -> "BLT":
        from blt.models.blt import BLT

        return BLT(self)

    def flops_per_byte(self, patch_size: float) -> float:
        width, k = self.encoder.width, self.cross_attention.k
        crossings = self.encoder_cross_layers + self.decoder_cross_layers
        # Whichever its direction, a cross-attention has two square projections on each side.
        per_byte = (
            transformer_flops(self.encoder, self.context)
            + transformer_flops(self.decoder, self.context)
            + crossings * (4 * width**2 + 4 * width * k)
            + 2 * width * VOCAB_SIZE
        )
        per_patch = (
            transformer_flops(self.latent, self.context / patch_size)
            + crossings * 4 * width**2 * k
            + 2 * width * self.encoded_width * (self.pooling != "learned")
            + 2 * self.encoded_width * self.latent.width * (self.encoded_width != self.latent.width)
            + 2 * self.latent.width * self.decoded_width
        )
        return per_byte + per_patch / patch_size

    def paper_flops_per_byte(self, patch_size: float) -> float:
        """Forward FLOPs by the paper's formula, which assumes a 4× feed-forward and half-full windows."""
        width, k, p = self.encoder.width, self.cross_attention.k, patch_size

        def layers(count: int, h: int, keys: float, ratio: float) -> float:
            return count * (2 * h * (keys + 1) + (4 * ratio + 4) * h**2)

        def transformer(stack: TransformerConfig, keys: float) -> float:
            return 16 * stack.layers * stack.width**2 + layers(stack.layers, stack.width, keys, 1)

        return (
            transformer(self.latent, self.context / p) / p
            + transformer(self.encoder, self.encoder.window or self.context)
            + transformer(self.decoder, self.decoder.window or self.context)
            + 2 * width * 256
            + layers(self.encoder_cross_layers, width, p, p / k) * k / p
            + layers(self.decoder_cross_layers, width, k, k / p)
        )
