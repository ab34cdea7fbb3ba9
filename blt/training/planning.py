"""What a run will take, worked out from its config alone."""

from collections import Counter
from dataclasses import dataclass

from torch import nn

from blt.batch import VOCAB_SIZE
from blt.models.base import ModelConfig
from blt.models.blt_config import BLTConfig
from blt.nn.config import TransformerConfig
from blt.nn.layers import Embedding, Linear
from blt.nn.transformer import Block
from blt.training.config import OptimizerConfig
from blt.training.optimizer import parts_of


def parameters_by_part(model: nn.Module) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        counts["hash_tables" if "hash_tables" in parts_of(name) else name.partition(".")[0]] += weight.numel()
    return dict(counts)


def state_bytes(model: nn.Module, optimizer: OptimizerConfig) -> int:
    """Weights, gradients and moments, all in fp32. Call `prepare_weights` first."""
    total = 0
    for module in model.modules():
        one_less = (isinstance(module, Embedding) and module.sparse) or (
            isinstance(module, Linear) and optimizer.name == "muon"
        )
        for weight in module.parameters(recurse=False):
            total += 4 * weight.numel() * (4 - one_less if weight.requires_grad else 1)
    return total


def gathered_bytes(model: nn.Module, value_bytes: int) -> int:
    """Under FSDP: the largest unit's weights and gradients while whole, and the buffers around them."""
    units = (module for module in model.modules() if isinstance(module, Block | Embedding))
    largest = max(sum(weight.numel() for weight in unit.parameters()) for unit in units)
    return largest * (3 * value_bytes + 4)


@dataclass(frozen=True)
class Activations:
    """Bytes that a position's forward pass keeps for the backward pass."""

    value_bytes: int  # 2 under bf16, where only the residual streams stay in fp32.
    checkpointing: bool

    def per_byte(self, config: ModelConfig, patch_size: float) -> float:
        logits = 3 * 4 * VOCAB_SIZE
        if not isinstance(config, BLTConfig):
            return logits + (self._stack(config) if isinstance(config, TransformerConfig) else 0)
        width, k, size = config.encoder.width, config.cross_attention.k, self.value_bytes
        crossings = config.encoder_cross_layers + config.decoder_cross_layers
        crossing = width * (8 + size * (2 + 2 * k) + (8 + 3 * size) * k / patch_size)
        return (
            logits
            + self._stack(config.encoder)
            + self._stack(config.decoder)
            + self._stack(config.latent) / patch_size
            + self._layers(crossings, crossing, width * (4 + (8 + 3 * size) * k / patch_size))
        )

    def _stack(self, config: TransformerConfig) -> float:
        values = 4 * config.width + 2 * config.key_width + 4 * config.hidden_width
        return self._layers(config.layers, 8 * config.width + self.value_bytes * values, 4 * config.width)

    def _layers(self, count: int, each: float, inputs: float) -> float:
        return count * inputs + min(count, 1) * each if self.checkpointing else count * each
