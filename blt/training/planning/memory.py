"""The tensors that one device holds at the peak of a step."""

from bisect import bisect_right

from torch import nn

from blt.distributed.mesh import Topology
from blt.distributed.tables import shardable, sharded_weights
from blt.models.base import Model
from blt.nn.costs import Activations
from blt.nn.layers import TiedHead
from blt.training.config import OptimizerConfig
from blt.training.optimizer import treatment
from blt.training.planning.job import Job

USABLE_MEMORY = 0.9  # The rest goes to the allocator, kernels and NCCL.
# Muon has one moment, and a table with sparse updates no gradient of its own size.
_COPIES = {"adamw": 4, "muon": 3, "rows": 3}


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
    return model.context * max(model.ask_cost("activation_bytes", patch_size, kept), moving)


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
