"""What a run will take, worked out from its config alone."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from blt.distributed.hardware import Hardware
from blt.models.base import Model
from blt.models.construction import skeleton
from blt.nn.costs import Activations, UnknownCost
from blt.training.budget import steps_within, training_flops_per_byte
from blt.training.config import OptimizerConfig, RunConfig
from blt.training.optimizer import prepare_weights, treatment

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
    patch_size = config.patcher.expected_patch_size if config.patcher else 1.0
    local = trainer.devices if isinstance(trainer.devices, int) else max(torch.cuda.device_count(), 1)
    parameters, state = parameters_by_part(model), state_bytes(model, config.optimizer)
    total = sum(parameters.values())

    def flops() -> dict[str, float]:
        forward = config.model.ask_cost("flops_per_byte", patch_size)
        return {
            "forward": forward,
            "forward_with_entropy_model": forward + entropy_flops,
            "training": training_flops_per_byte(config.model, patch_size),
        } | config.model.other_flops(patch_size)

    charged = entropy_flops * trainer.budget_includes_entropy * config.bytes_per_step
    steps = steps_within(config, patch_size, lambda steps: steps * charged)
    size = steps * config.bytes_per_step

    def time() -> dict[str, float]:
        slowdown = _FP32_SLOWDOWN if _is_half(trainer) else 1
        rate = bytes_per_second or nodes * local * flops_per_second / (
            flops()["training"] + slowdown * entropy_flops
        )
        return {"bytes_per_second": rate, "hours": size / rate / 3600}

    return {
        "parameters": parameters | {"total": total},
        "flops_per_byte": _if_known(flops),
        "run": {
            "devices": nodes * local,
            "patch_size": patch_size,
            "steps": steps,
            "bytes": size,
            "flops": _if_known(lambda: flops()["training"] * size),
        },
        "memory_gb_per_device": _if_known(lambda: _memory(config, model, patch_size, nodes, local)),
        "disk_gb": {
            "byte_store_for_one_pass": size / 1e9,
            "entropy_store": 2 * size / 1e9 if entropy_flops and config.entropies == "stored" else 0.0,
            "each_checkpoint": (state - 4 * sum(w.numel() for w in model.parameters() if w.requires_grad))
            / 1e9,
            "model_folder": 4 * total / 1e9,
        },
        "time": _if_known(time),
    }


def _if_known(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except UnknownCost as missing:
        return f"unknown: define {missing}"


def _is_half(hardware: Hardware) -> bool:
    return hardware.precision == "bf16" or (hardware.precision == "auto" and hardware.accelerator != "cpu")


def _memory(config: RunConfig, model: Model, patch_size: float, nodes: int, local: int) -> dict[str, Any]:
    trainer, devices = config.trainer, nodes * local
    half = _is_half(trainer)
    activations = Activations(2 if half else 4, trainer.activation_checkpointing)
    positions = min(config.rows_per_pass, -(-config.rows_per_step // devices)) * config.model.context
    state = state_bytes(model, config.optimizer)
    # Autocast keeps a bf16 copy of each matrix until the backward pass.
    casts = (
        2 * half * sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))
    )
    fixed = {"ddp": state + casts, "fsdp": state + casts}
    if (shards := local if trainer.replicate_nodes else devices) > 1:
        fixed["fsdp"] = state // shards + gathered_bytes(model, activations.value_bytes)
    return {
        strategy: {
            name: (held + positions * config.model.ask_cost("activation_bytes", size, activations)) / 1e9
            for name, size in (("typical", patch_size), ("at_one_patch_a_byte", 1.0))
        }
        for strategy, held in fixed.items()
    }


def parameters_by_part(model: Model) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for name, weight in model.named_parameters():
        counts[model.parts_of(name)[0]] += weight.numel()
    return dict(counts)


def state_bytes(model: Model, optimizer: OptimizerConfig) -> int:
    """Weights, gradients and moments, all in fp32. Call `prepare_weights` first."""
    # Muon has one moment, and a table with sparse updates no gradient of its own size.
    copies = {"adamw": 4, "muon": 3, "rows": 3}
    return sum(
        4
        * weight.numel()
        * (
            copies[treatment(model, name, optimizer)[0]] + bool(optimizer.average_steps)
            if weight.requires_grad
            else 1
        )
        for name, weight in model.named_parameters()
    )


def gathered_bytes(model: Model, value_bytes: int) -> int:
    """Under FSDP: the largest unit's weights and gradients while whole, and the buffers around them."""
    largest = max(
        sum(weight.numel() for weight in unit.parameters()) for unit in model.shard_units() or [model]
    )
    # FSDP frees a unit when its inputs get their gradients. Ids get none, so the tables stay to the end.
    tables = sum(
        weight.numel()
        for name, weight in model.named_parameters()
        if "hash_tables" in model.parts_of(name) and weight.requires_grad
    )
    return max(largest, tables) * 2 * value_bytes + largest * (value_bytes + 4)
