"""FSDP2, applied to a model from outside."""

from collections.abc import Iterable

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from blt.distributed import ranks
from blt.distributed.launch import Mesh


def shard(model: nn.Module, units: Iterable[nn.Module], mesh: Mesh, dtype: torch.dtype | None) -> None:
    """Each of `units` is gathered on its own, in `dtype`. Tables that are sharded by row stay as they are."""
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    # FSDP cannot shard a scalar, so every rank keeps those.
    ignored = {weight for weight in model.parameters() if not weight.ndim or isinstance(weight, DTensor)}
    for unit in units:
        if set(unit.parameters()) - ignored:
            fully_shard(unit, mesh=mesh.weights, mp_policy=policy, ignored_params=ignored)
    # What is left is small, and stays in fp32 as it would without sharding.
    fully_shard(model, mesh=mesh.weights, ignored_params=ignored)


def allow_unused_weights(model: nn.Module) -> None:
    """Otherwise a weight that only some ranks use would put their collectives out of step."""
    # Not in all supported versions of torch.
    if allow := getattr(model, "set_reduce_scatter_unused_params", None):
        allow(True)


def is_sharded(model: nn.Module) -> bool:
    return isinstance(model, FSDPModule)


def plan_reduction(model: nn.Module, mesh: Mesh, ends_step: bool) -> None:
    """Says what the next backward pass does with its gradients. Lightning sees to this for DDP only."""
    if isinstance(model, FSDPModule):
        model.set_requires_gradient_sync(ends_step or mesh.topology.reduces_each_pass)
        model.set_requires_all_reduce(ends_step)


def average_unsharded_gradients(model: nn.Module) -> None:
    for weight in model.parameters() if is_sharded(model) else ():
        if weight.requires_grad and not isinstance(weight, DTensor):
            grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.grad = ranks.summed(grad) / ranks.world_size()


def reshard(model: nn.Module) -> None:
    """The outermost weights stay gathered after a forward pass with no backward pass."""
    if isinstance(model, FSDPModule):
        model.reshard()
