"""FSDP2, applied to a model from outside, and helpers that treat sharded and plain tensors alike."""

import zlib
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from blt.distributed import ranks


def shard(
    model: nn.Module, units: Iterable[nn.Module], device: torch.device, dtype: torch.dtype, replicas: int
) -> None:
    """Each of `units` is gathered on its own. FSDP cannot shard a scalar, so every rank keeps those."""
    world = ranks.world_size()
    if replicas > 1:
        mesh = init_device_mesh(
            device.type, (replicas, world // replicas), mesh_dim_names=("replicate", "shard")
        )
    else:
        mesh = init_device_mesh(device.type, (world,))
    policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    scalars = {weight for weight in model.parameters() if not weight.ndim}
    for unit in units:
        fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=scalars)
    # What is left is small, and stays in fp32 as it would without sharding.
    fully_shard(model, mesh=mesh, ignored_params=scalars)


def allow_unused_weights(model: nn.Module) -> None:
    """Otherwise a weight that only some ranks use would put their collectives out of step."""
    if allow := getattr(
        model, "set_reduce_scatter_unused_params", None
    ):  # Not in all supported versions of torch.
        allow(True)


def is_sharded(model: nn.Module) -> bool:
    return isinstance(model, FSDPModule)


def average_unsharded_gradients(model: nn.Module) -> None:
    for weight in model.parameters() if is_sharded(model) else ():
        if weight.requires_grad and not isinstance(weight, DTensor):
            grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.grad = ranks.summed(grad) / ranks.world_size()


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """Of sharded and plain tensors together."""
    groups = ([each for each in tensors if isinstance(each, DTensor) == sharded] for sharded in (True, False))
    norms = [whole(nn.utils.get_total_norm(group, foreach=True)) for group in groups if group]
    return norms[0] if len(norms) == 1 else torch.hypot(*norms)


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
def assign(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> int:
    """Fill weights one at a time, so that no rank ever holds them all. Returns a fingerprint of them."""
    held, samples = model.state_dict(), {}
    for name, value in weights:
        weight = held[name]
        local(weight).copy_(shard_like(weight, value))
        samples[name] = fingerprint([value])
    return hash(tuple(samples.values()))


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """Enough to tell the weights of one training step from those of another."""
    return zlib.crc32(repr([each.detach().flatten()[:16].tolist() for each in tensors]).encode())


@torch.no_grad()
def gather_to_first(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """All of them, in the main memory of rank 0. The other ranks get nothing."""
    weights = {}
    for name, weight in tensors.items():
        value = whole(weight).detach()
        if ranks.rank() == 0:
            weights[name] = value.cpu()
    return weights
