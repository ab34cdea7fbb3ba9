"""BLT's FLOPs and activation memory, per byte."""

from blt.batch import VOCAB_SIZE
from blt.models.blt.sizes import BLTSizes
from blt.nn.config import TransformerConfig
from blt.nn.costs import Activations
from blt.nn.transformer import stack_activations, stack_flops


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
