"""Treats sharded and plain tensors alike, and shares out work on them. A sharded tensor is cut into runs of whole rows."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping

import torch
import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from blt.distributed import ranks
from blt.distributed.launch import Mesh


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def rows_of_shard(rows: int, shards: int, shard: int) -> slice:
    """As DTensor cuts them: the last shards may be short, or empty."""
    size = -(-rows // shards)
    return slice(min(shard * size, rows), min((shard + 1) * size, rows))


def held_rows(tensor: Tensor) -> slice:
    """Those of the whole tensor that `local` gives."""
    if not isinstance(tensor, DTensor):
        return slice(0, None)
    mesh, last = tensor.device_mesh, tensor.device_mesh.ndim - 1
    return rows_of_shard(len(tensor), mesh.size(last), mesh.get_local_rank(last))


def shard_count(tensor: Tensor) -> int:
    return tensor.device_mesh.shape[-1] if isinstance(tensor, DTensor) else 1


def is_first_copy(tensor: Tensor) -> bool:
    """Whether no earlier rank holds the rows that this one does."""
    return ranks.rank() < shard_count(tensor)


def total_norm(parts: Mapping[Tensor, Tensor]) -> Tensor:
    """Over all ranks. `parts` has, for each weight, this rank's values of something sharded like it."""
    by_shards = defaultdict(list)
    for weight, values in parts.items():
        by_shards[shard_count(weight)].append(values)
    norms = {shards: nn.utils.get_total_norm(group, foreach=True) for shards, group in by_shards.items()}
    plain = norms.pop(1, None)
    if plain is not None and not norms:
        return plain
    # Each shard lies on world / shards ranks.
    squares = [norm.square() * (shards / ranks.world_size()) for shards, norm in norms.items()]
    sharded = ranks.summed(torch.stack(squares).sum()).sqrt()
    return sharded if plain is None else torch.hypot(sharded, plain)


@torch.no_grad()
def assign(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> int:
    """Fill weights one at a time, each from its whole value or from this rank's rows of it.

    Returns a fingerprint of the whole values.
    """
    held, samples = model.state_dict(), {}
    for name, value in weights:
        weight = held[name]
        if value.shape == weight.shape:
            samples[name] = fingerprint([value])
            value = value[held_rows(weight)] if value.ndim else value
        local(weight).copy_(value)
    return hash(tuple(samples.values()))


def fingerprint(tensors: Iterable[Tensor]) -> int:
    """Enough to tell the weights of one training step from those of another."""
    return zlib.crc32(repr([each.detach().flatten()[:16].tolist() for each in tensors]).encode())


def on_one_rank_each(work: Callable[[Tensor], Tensor], parts: Tensor, rows: int, mesh: Mesh) -> Tensor:
    """This rank's part of `work(matrices)`, where one rank alone works on each matrix.

    `parts` is [matrices, this rank's share of their `rows`, columns].
    """
    by_replica = parts.tensor_split(mesh.topology.replicas)
    if len(ours := by_replica[mesh.replica]):
        ours.copy_(work(ours) if mesh.topology.shards == 1 else _within_replica(work, ours, rows, mesh))
    for replica, results in enumerate(by_replica if len(by_replica) > 1 else ()):
        if len(results):
            dist.broadcast(results, group=mesh.replica_group, group_src=replica)
    return parts


def _within_replica(work: Callable[[Tensor], Tensor], parts: Tensor, rows: int, mesh: Mesh) -> Tensor:
    shards, held = mesh.topology.shards, parts.shape[1]
    size, counts = -(-rows // shards), [len(each) for each in parts.tensor_split(shards)]
    mine = [counts[mesh.shard]] * shards
    padded = F.pad(parts, (0, 0, 0, size - held)).contiguous()
    pieces = padded.new_empty(sum(mine), *padded.shape[1:])
    dist.all_to_all_single(pieces, padded, mine, counts, mesh.shard_group)
    if len(pieces):
        results = work(rearrange(pieces, "(s m) r c -> m (s r) c", s=shards)[:, :rows])
        results = F.pad(results, (0, 0, 0, size * shards - rows))
        pieces = rearrange(results, "m (s r) c -> (s m) r c", s=shards).contiguous()
    dist.all_to_all_single(padded, pieces, counts, mine, mesh.shard_group)
    return padded[:, :held]
