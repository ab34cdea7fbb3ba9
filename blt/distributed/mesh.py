"""How a job's ranks are arranged. Whatever shards or shares out work is handed the one Mesh."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from blt.distributed import launch
from blt.distributed.hardware import Hardware


@dataclass(frozen=True)
class Topology:
    """The arrangement alone, which needs no ranks to be running."""

    hardware: Hardware
    ranks: int
    per_node: int

    @classmethod
    def of_this_job(cls, hardware: Hardware) -> Self:
        return cls(hardware, launch.all_ranks(hardware), launch.local_ranks(hardware))

    @property
    def nodes(self) -> int:
        return self.ranks // self.per_node

    @property
    def shards(self) -> int:
        """How many ranks share one copy of the weights, hash tables aside."""
        if self.hardware.strategy != "fsdp":
            return 1
        return self.per_node if self.hardware.replicate_nodes else self.ranks

    @property
    def replicas(self) -> int:
        return self.ranks // self.shards

    @property
    def shards_tables(self) -> bool:
        return self.hardware.shard_tables and self.ranks > 1

    @property
    def reduces_each_pass(self) -> bool:
        """Among the shards of one copy. Between copies, gradients are always reduced once a step."""
        choice = self.hardware.reduce_gradients
        return self.shards > 1 and (self.shards <= self.per_node if choice == "auto" else choice == "pass")


class Mesh:
    """The process groups of a topology. All ranks must make theirs together."""

    def __init__(self, topology: Topology, device: torch.device) -> None:
        self.topology, self.device = topology, device
        self.everyone = init_device_mesh(device.type, (topology.ranks,))
        self.weights = self.everyone  # As FSDP wants it.
        self.shard_group = self.replica_group = self.everyone.get_group()
        if topology.replicas > 1 and topology.hardware.strategy == "fsdp":
            shape, names = (topology.replicas, topology.shards), ("replicate", "shard")
            self.weights = init_device_mesh(device.type, shape, mesh_dim_names=names)
            self.replica_group, self.shard_group = map(self.weights.get_group, names)
        self.replica, self.shard = divmod(dist.get_rank(), topology.shards)
        # Rows move while gradients are being reduced. NCCL still needs all ranks to launch the two in one order.
        self.table_group = dist.new_group(timeout=launch.PATIENCE)
        # Other threads keep no order with this one, so each has a group of its own, between the hosts.
        self.background_group, self.routing_group = (
            dist.new_group(timeout=launch.PATIENCE, backend=_host_backend()) for _ in range(2)
        )

    @classmethod
    def joined(cls, hardware: Hardware, device: torch.device) -> Self | None:
        """None in a single process."""
        return cls(Topology.of_this_job(hardware), device) if launch.is_launched() else None

    def __deepcopy__(self, _: Any) -> Self:
        """A callback's copy of the model lies on the same ranks."""
        return self


def _host_backend() -> str | None:
    return "gloo" if "nccl" in dist.get_backend() else None
