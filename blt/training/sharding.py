"""FSDP2, applied to a model from outside, and helpers that treat sharded and plain tensors alike."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from blt import ranks
from blt.nn.transformer import Block


def shard(model: nn.Module, device: torch.device, dtype: torch.dtype, replicas: int) -> None:
    """Each block and each hash table is gathered on its own. The backward pass ends with all tables whole."""
    world = ranks.world_size()
    if replicas > 1:
        mesh = init_device_mesh(
            device.type, (replicas, world // replicas), mesh_dim_names=("replicate", "shard")
        )
    else:
        mesh = init_device_mesh(device.type, (world,))
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for name, module in list(model.named_modules()):
        if isinstance(module, Block) or name.rpartition(".")[0].endswith("hash_tables"):
            fully_shard(module, mesh=mesh, mp_policy=policy)
    # What is left is small, and stays in fp32 as it would without sharding.
    fully_shard(model, mesh=mesh)


def reshard(model: nn.Module) -> None:
    """The outermost weights stay gathered after a forward pass with no backward pass."""
    if isinstance(model, FSDPModule):
        model.reshard()


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(like: Tensor, value: Tensor) -> Tensor:
    """This rank's part of `value`, which every rank holds whole."""
    if isinstance(like, DTensor):
        return distribute_tensor(
            value.contiguous(), like.device_mesh, like.placements, src_data_rank=None
        ).to_local()
    return value


@torch.no_grad()
def assign(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    """Fill weights one at a time, so that no rank ever holds them all."""
    for name, value in weights:
        weight = model.get_parameter(name)
        local(weight).copy_(shard_like(weight, value))


@torch.no_grad()
def gather_to_first(model: nn.Module) -> dict[str, Tensor]:
    """All weights, in the main memory of rank 0. The other ranks get nothing."""
    weights = {}
    for name, weight in model.named_parameters():
        value = whole(weight).detach()
        if ranks.rank() == 0:
            weights[name] = value.cpu()
    return weights
