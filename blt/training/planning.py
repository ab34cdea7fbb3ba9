"""What a run will take, worked out from its config alone."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from blt.batch import VOCAB_SIZE
from blt.formats.stored import skeleton
from blt.models.base import ModelConfig
from blt.models.blt_config import BLTConfig
from blt.models.megabyte import MegabyteConfig
from blt.models.token_lm import TokenLMConfig
from blt.nn.config import TransformerConfig
from blt.nn.layers import Embedding, Linear
from blt.nn.transformer import Block
from blt.training.config import Hardware, OptimizerConfig, RunConfig
from blt.training.optimizer import parts_of, prepare_weights

# Assumed for patchers that are not calibrated to a size.
_TYPICAL_PATCH_SIZE = 4.5
# The entropy pass is in fp32, which is assumed to be this much slower on a GPU than bf16.
_FP32_SLOWDOWN = 10


def plan(
    config: RunConfig,
    entropy_flops: float,
    nodes: int,
    flops_per_second: float,
    bytes_per_second: float | None,
) -> dict[str, Any]:
    """`entropy_flops` is per byte, and `flops_per_second` per device."""
    model, trainer = skeleton(config.model), config.trainer
    prepare_weights(model, config.optimizer)
    patch_size = getattr(config.patcher, "patch_size", _TYPICAL_PATCH_SIZE) if config.patcher else 1.0
    forward = config.model.flops_per_byte(patch_size)
    flops = {
        "forward": forward,
        "forward_with_entropy_model": forward + entropy_flops,
        "training": 3 * forward,
    }
    if isinstance(config.model, BLTConfig):
        flops["forward_by_the_paper"] = config.model.paper_flops_per_byte(patch_size)
    charged = 3 * forward + entropy_flops * trainer.budget_includes_entropy
    steps = int(trainer.max_flops / charged / config.bytes_a_step) if trainer.max_flops else trainer.max_steps
    size, parameters = steps * config.bytes_a_step, parameters_by_part(model)
    local = trainer.devices if isinstance(trainer.devices, int) else max(torch.cuda.device_count(), 1)
    slowdown = _FP32_SLOWDOWN if _is_half(trainer) else 1
    rate = bytes_per_second or nodes * local * flops_per_second / (3 * forward + slowdown * entropy_flops)
    total, state = sum(parameters.values()), state_bytes(model, config.optimizer)
    return {
        "parameters": parameters | {"total": total},
        "flops_per_byte": flops,
        "run": {
            "devices": nodes * local,
            "patch_size": patch_size,
            "steps": steps,
            "bytes": size,
            "flops": 3 * forward * size,
        },
        "memory_gb_per_device": _memory(config, model, patch_size, nodes, local),
        "disk_gb": {
            "byte_store_for_one_pass": size / 1e9,
            "entropy_store": 2 * size / 1e9 if entropy_flops and config.entropies == "stored" else 0.0,
            "each_checkpoint": (state - 4 * sum(w.numel() for w in model.parameters() if w.requires_grad))
            / 1e9,
            "model_folder": 4 * total / 1e9,
        },
        "time": {"bytes_per_second": rate, "hours": size / rate / 3600},
    }


def _is_half(hardware: Hardware) -> bool:
    return hardware.precision == "bf16" or (hardware.precision == "auto" and hardware.accelerator != "cpu")


def _memory(config: RunConfig, model: nn.Module, patch_size: float, nodes: int, local: int) -> dict[str, Any]:
    trainer, devices = config.trainer, nodes * local
    half = _is_half(trainer)
    activations = Activations(2 if half else 4, trainer.activation_checkpointing)
    positions = min(config.rows_a_pass, -(-config.rows_a_step // devices)) * config.model.context
    state = state_bytes(model, config.optimizer)
    # Autocast keeps a bf16 copy of each matrix until the backward pass.
    casts = 2 * half * sum(module.weight.numel() for module in model.modules() if isinstance(module, Linear))
    fixed = {"ddp": state + casts, "fsdp": state + casts}
    if (shards := local if trainer.replicate_nodes else devices) > 1:
        fixed["fsdp"] = state // shards + gathered_bytes(model, activations.value_bytes)
    return {
        strategy: {
            name: (held + positions * activations.per_byte(config.model, size)) / 1e9
            for name, size in (("typical", patch_size), ("at_one_patch_a_byte", 1.0))
        }
        for strategy, held in fixed.items()
    }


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
    # FSDP frees a unit when its inputs get their gradients. Ids get none, so the tables stay to the end.
    tables = sum(
        w.numel()
        for name, w in model.named_parameters()
        if "hash_tables" in parts_of(name) and w.requires_grad
    )
    return max(largest, tables) * 2 * value_bytes + largest * (value_bytes + 4)


@dataclass(frozen=True)
class Activations:
    """Bytes that a position's forward pass keeps for the backward pass."""

    value_bytes: int  # 2 under bf16, where only the residual streams stay in fp32.
    checkpointing: bool

    def per_byte(self, config: ModelConfig, patch_size: float) -> float:
        logits = 3 * 4 * VOCAB_SIZE
        if isinstance(config, TokenLMConfig):
            return (3 * 4 * config.ids + self._stack(config)) / patch_size
        if isinstance(config, MegabyteConfig):
            return logits + self._stack(config.decoder) + self._stack(config.latent) / config.patch_size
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
        values = 4 * config.width + 2 * config.key_width + 3 * config.hidden_width
        return self._layers(config.layers, 8 * config.width + self.value_bytes * values, 4 * config.width)

    def _layers(self, count: int, each: float, inputs: float) -> float:
        return count * inputs + min(count, 1) * each if self.checkpointing else count * each
