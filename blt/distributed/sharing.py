"""Shares out work on whole matrices, of which each rank may hold only some rows."""

from collections.abc import Callable

import torch.distributed as dist
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from blt.distributed.mesh import Mesh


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
