"""One stage as it would lie on a cluster, and the tensors that one device holds at the peak of a step."""

from bisect import bisect_right
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import psutil
import torch
from torch import nn

from blt.data.rows import StepShape
from blt.distributed.hash_tables import shardable, sharded_weights
from blt.distributed.launch import Topology
from blt.errors import require_positive
from blt.models.base import Model
from blt.models.build import skeleton
from blt.nn.config import Activations
from blt.nn.layers import TiedHead
from blt.training.config import OptimizerConfig, RunConfig
from blt.training.flops import flops_of
from blt.training.optimizer import prepare_weights, treatment

# In bf16, from blt_base on an H200 (docs/performance.md): the speed without compiling over that with it.
_EAGER_SPEED = 533 / 799
USABLE_MEMORY = 0.9  # The rest goes to the allocator, kernels and NCCL.
# Muon has one moment, and a table with sparse updates no gradient of its own size.
_COPIES = {"adamw": 4, "muon": 3, "rows": 3}


@dataclass(frozen=True)
class Device:
    """Its rates are those that compiled training reaches, not peaks. The defaults are an H100's."""

    memory_gb: float = 80
    flops_per_second: float = 2.8e14
    fp32_flops_per_second: float = 2.7e13
    link_bytes_per_second: float = 3.6e11  # What it can send to the other devices of its node.

    def __post_init__(self) -> None:
        require_positive(self, *(field.name for field in fields(self)))

    @classmethod
    def cpu(cls, ranks_per_node: int) -> Self:
        return cls(psutil.virtual_memory().total / 1e9 / ranks_per_node, 6e10, 6e10, 1e9)

    def rate(self, in_bf16: bool, is_eager_gpu: bool = False) -> float:
        if not in_bf16:
            return self.fp32_flops_per_second
        return self.flops_per_second * (_EAGER_SPEED if is_eager_gpu else 1)


@dataclass(frozen=True)
class Network:
    node_bytes_per_second: float = 3.2e11  # What one node can send to the others.

    def __post_init__(self) -> None:
        require_positive(self, "node_bytes_per_second")


@dataclass(frozen=True)
class Job:
    config: RunConfig
    model: Model  # Shapes alone.
    nodes: int

    @classmethod
    def of(cls, config: RunConfig, nodes: int) -> Self:
        job = cls(config, skeleton(config.model), nodes)
        prepare_weights(job.model, config.optimizer, config.seed, config.freezes_in_bf16(job.in_bf16))
        return job

    def with_trainer(self, **changes: Any) -> Self:
        return replace(self, config=self.config.with_trainer(**changes))

    @property
    def topology(self) -> Topology:
        trainer = self.config.trainer
        local = trainer.devices if isinstance(trainer.devices, int) else max(torch.cuda.device_count(), 1)
        return Topology(trainer, self.nodes * local, local)

    @property
    def on_cpu(self) -> bool:
        return self.config.trainer.accelerator == "cpu"

    @property
    def is_eager_gpu(self) -> bool:
        return not self.on_cpu and self.config.trainer.compile is not True

    @property
    def in_bf16(self) -> bool:
        precision = self.config.trainer.precision
        return precision == "bf16" or (precision == "auto" and not self.on_cpu)

    @property
    def value_bytes(self) -> int:
        return 2 if self.in_bf16 else 4

    @property
    def patch_size(self) -> float:
        return self.config.expected_patch_size

    @cached_property
    def training_flops_per_byte(self) -> float:
        return flops_of(self.model)(self.patch_size)

    @property
    def passes(self) -> int:
        """Of each rank, in a step."""
        config = self.config
        return StepShape.fitting(config.rows_per_step, config.rows_per_pass, self.topology.ranks).accumulation

    @property
    def rows_per_pass(self) -> int:
        """The most that any pass gets."""
        return -(-self.config.rows_per_step // (self.passes * self.topology.ranks))


def state_bytes(
    model: Model, optimizer: OptimizerConfig, topology: Topology | None = None, gradients: bool = True
) -> int:
    """One rank's weights, gradients and moments. Call `prepare_weights` first."""
    total, tables = 0, sharded_weights(model, topology) if topology else set()
    for name, weight in model.named_parameters():
        method, copies = treatment(model, name, optimizer)[0], 1
        if weight.requires_grad:
            copies = _COPIES[method] + bool(optimizer.average_steps) - (method != "rows" and not gradients)
        shards = 1 if topology is None else topology.ranks if weight in tables else topology.shards
        total += weight.element_size() * weight.numel() * copies // shards
    return total


def peak_bytes(job: Job, patch_size: float) -> float:
    return _fixed_bytes(job) + job.rows_per_pass * _row_bytes(job, patch_size)


def rows_that_fit(job: Job, patch_size: float, memory: float, most: int) -> int:
    """The rows of a pass, up to `most`, that make the fewest passes within `memory`, or 0."""
    context, share = job.config.model.context, -(-job.config.rows_per_step // job.topology.ranks)

    def with_rows(rows: int) -> Job:
        return job.with_trainer(micro_batch_bytes=rows * context)

    # A single pass spares some copies, so it may fit where a shorter one does not.
    if share <= most and peak_bytes(with_rows(share), patch_size) <= memory:
        return share
    sizes = range(1, min(share, most + 1))
    rows = bisect_right(sizes, memory, key=lambda rows: peak_bytes(with_rows(rows), patch_size))
    return rows and with_rows(rows).rows_per_pass


def _row_bytes(job: Job, patch_size: float) -> float:
    kept = Activations(job.value_bytes, job.config.trainer.activation_checkpointing)
    # Table rows lie in three buffers on their way, but only before and after all other activations.
    moving = sum(3 * 4 * each.config.tables * each.width for each in shardable(job.model, job.topology))
    model = job.config.model
    return model.context * max(model.activation_bytes(patch_size, kept), moving)


def _fixed_bytes(job: Job) -> int:
    model, topology = job.model, job.topology
    tables, state = sharded_weights(model, topology), state_bytes(model, job.config.optimizer, topology)
    gradients = 4 * sum(
        each.numel() for each in model.parameters() if each.requires_grad and each not in tables
    )
    if topology.shards > 1:
        waiting = job.passes > 1 and not topology.reduces_each_pass
        return state + _gathered_bytes(job) + gradients * waiting
    # Autocast keeps a bf16 copy of each matrix until the backward pass, and DDP copies gradients into buckets.
    matrices = sum(
        module.weight.numel()
        for module in model.modules()
        if isinstance(module, nn.Linear | TiedHead) and module.weight.element_size() == 4
    )
    return state + 2 * matrices * job.in_bf16 + gradients * (topology.ranks > 1)


def _gathered_bytes(job: Job) -> int:
    """Under FSDP: the largest unit's weights and gradients while whole, and the buffers around them."""
    model, by_row = job.model, sharded_weights(job.model, job.topology)
    largest = max(
        sum(weight.numel() for weight in unit.parameters() if weight not in by_row)
        for unit in model.shard_units() or [model]
    )
    # FSDP frees a unit when its inputs get their gradients. Ids get none, so its tables stay to the end.
    tables = sum(
        weight.numel()
        for name, weight in model.named_parameters()
        if "hash_tables" in model.parts_of(name) and weight.requires_grad and weight not in by_row
    )
    return max(largest, tables) * 2 * job.value_bytes + largest * (job.value_bytes + 4)
