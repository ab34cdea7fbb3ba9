"""Forward FLOPs of the shared parts, counted as the model really computes them."""

from blt.nn.config import TransformerConfig


def mean_keys(length: float, window: int | None) -> float:
    """Keys in view of the average position in a causal segment."""
    seen = min(window or length, length)
    return (seen * (seen + 1) / 2 + (length - seen) * seen) / length


def transformer_flops(config: TransformerConfig, length: float) -> float:
    """Per position, in segments of `length`."""
    weights = config.width * (2 * config.width + 2 * config.key_width + 3 * config.hidden_width)
    return config.layers * (2 * weights + 4 * config.width * mean_keys(length, config.window))
