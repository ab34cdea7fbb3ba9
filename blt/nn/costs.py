"""What a forward pass costs, per position."""

from dataclasses import dataclass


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
