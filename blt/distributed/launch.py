"""The devices that a job runs on: counting its ranks, joining them, and arranging them in a mesh."""

import logging
import os
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Literal, Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from blt.distributed import ranks, slurm
from blt.distributed.signals import end_with_parent
from blt.errors import BLTError, first_line, require, require_at_most
from blt.nn.kernels.attention import Backend
from blt.nn.processor import has_bf16_units

log = logging.getLogger(__name__)

_MOST_CPU_RANKS = max(os.cpu_count() or 1, 64)
# Ranks wait for each other while one of them fits a tokenizer or writes to a slow disk.
PATIENCE = timedelta(hours=1)


@dataclass(frozen=True)
class Hardware:
    strategy: Literal["ddp", "fsdp"] = "ddp"  # With one device, neither does anything.
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    devices: int | Literal["auto"] = 1  # On each node.
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    micro_batch_bytes: int | Literal["auto"] = "auto"  # The most that one device takes in one pass.
    replicate_nodes: bool = False
    shard_tables: bool = True  # By row, over all ranks, under either strategy.
    # Under FSDP. By default, once a step between nodes.
    reduce_gradients: Literal["auto", "pass", "step"] = "auto"
    attention: Backend = "auto"
    compile: bool | Literal["auto"] = "auto"
    activation_checkpointing: bool = False
    deterministic: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        for key in ("devices", "micro_batch_bytes"):
            value = getattr(self, key)
            require(value == "auto" or value > 0, f"{key} must be positive, not {value}")
        require((self.workers or 0) >= 0, "workers cannot be negative")
        require_at_most(self, workers=256)


def is_launched() -> bool:
    """Whether this process is already one of several ranks."""
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def is_first() -> bool:
    """Also before the ranks have joined each other."""
    return os.environ.get("RANK", "0") == "0"


def adopt_slurm_ranks() -> None:
    """If srun started this process as one of several, say so in the variables that torchrun would set."""
    if "RANK" not in os.environ:
        os.environ.update(slurm.rank_variables())


def device_type(hardware: Hardware) -> str:
    if hardware.accelerator == "cpu":
        return "cpu"
    has_gpu = torch.cuda.device_count() > 0
    problem = _cuda_problem() if has_gpu else "no GPU is visible"
    require(hardware.accelerator != "cuda" or not problem, f"trainer.accelerator=cuda, but {problem}.")
    return "cpu" if problem else "cuda"


@cache
def _cuda_problem() -> str | None:
    """With a driver that is too old, torch counts a GPU and cannot use it."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        log.warning(f"Warning: CUDA does not work here, which leaves the CPU: {first_line(error)}")
        return f"CUDA does not work: {first_line(error).rstrip('.')}"
    return None


def local_ranks(hardware: Hardware) -> int:
    gpus = torch.cuda.device_count() if device_type(hardware) == "cuda" else None
    if is_launched():
        started = int(os.environ["LOCAL_WORLD_SIZE"])
        require(
            hardware.devices in ("auto", 1, started),
            f"trainer.devices={hardware.devices}, but {started} ranks were started on each node. "
            "Start one task for each device.",
        )
        require(
            started <= (gpus or started),
            f"{started} ranks were started on this node, and each sees {gpus} GPUs. Each must see all of the "
            "node's GPUs: with SLURM, use --gpus-per-node and not --gpus-per-task.",
        )
        if hardware.devices == "auto" and gpus and started < gpus:
            _warn_of_idle_gpus(started, gpus)
        return started
    if hardware.devices == "auto":
        return gpus or 1
    require(
        hardware.devices <= (gpus or hardware.devices),
        f"trainer.devices={hardware.devices}, but {gpus} GPUs are visible.",
    )
    require(
        gpus or hardware.devices <= _MOST_CPU_RANKS,
        f"trainer.devices can be at most {_MOST_CPU_RANKS} on this CPU, not {hardware.devices}.",
    )
    return hardware.devices


@cache
def _warn_of_idle_gpus(started: int, gpus: int) -> None:
    log.warning(
        f"Warning: this job uses {started} of each node's {gpus} GPUs, since a rank takes one. To use all, give "
        f"SLURM --ntasks-per-node={gpus}, submitit tasks_per_node={gpus}, or torchrun --nproc-per-node={gpus}."
    )


def all_ranks(hardware: Hardware) -> int:
    """Also before they have been started."""
    return int(os.environ["WORLD_SIZE"]) if is_launched() else local_ranks(hardware)


def compute_dtype(hardware: Hardware, device: torch.device) -> torch.dtype:
    native = device.type == "cuda" and has_bf16_units(device)
    return (
        torch.bfloat16
        if hardware.precision == "bf16" or (hardware.precision == "auto" and native)
        else torch.float32
    )


def join(hardware: Hardware) -> torch.device:
    """Join the other ranks, if there are any. Returns this rank's device."""
    device = torch.device("cpu")
    if device_type(hardware) == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) if is_launched() else 0)
        torch.cuda.set_device(device)
    if is_launched() and not dist.is_initialized():
        if dist.is_torchelastic_launched():
            end_with_parent(os.getppid())
        on_gpu = device.type == "cuda"
        # What the hosts tell each other goes by gloo, and so never waits for a GPU.
        backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
        try:
            dist.init_process_group(backend, timeout=PATIENCE, device_id=device if on_gpu else None)
        except RuntimeError as error:
            if "gloo" not in str(error).lower():
                raise
            raise BLTError(
                f"The ranks cannot reach each other by gloo: {first_line(error)}\n"
                "Set GLOO_SOCKET_IFNAME to the network interface between the nodes, as `ip address` lists it."
            ) from None
        _require_ranks_in_blocks()
    return device


def _require_ranks_in_blocks() -> None:
    """Sharding within nodes, and the turns in which nodes write, both follow from a rank's number."""
    per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    node, local = divmod(dist.get_rank(), per_node)
    is_in_place = (node, local) == (int(os.environ.get("GROUP_RANK", node)), int(os.environ["LOCAL_RANK"]))
    require(
        all(ranks.gathered(is_in_place)),
        f"Each node must hold {per_node} ranks with consecutive numbers, and this job's are spread otherwise.\n"
        "With SLURM, use --distribution=block.",
    )


@dataclass(frozen=True)
class Topology:
    """The arrangement alone, which needs no ranks to be running."""

    hardware: Hardware
    ranks: int
    per_node: int

    @classmethod
    def of_this_job(cls, hardware: Hardware) -> Self:
        return cls(hardware, all_ranks(hardware), local_ranks(hardware))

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
        self.table_group = dist.new_group(timeout=PATIENCE)
        # Other threads keep no order with this one, so each has a group of its own, between the hosts.
        self.background_group, self.routing_group = (
            dist.new_group(timeout=PATIENCE, backend=_host_backend()) for _ in range(2)
        )

    @classmethod
    def joined(cls, hardware: Hardware, device: torch.device) -> Self | None:
        """None in a single process."""
        return cls(Topology.of_this_job(hardware), device) if is_launched() else None

    def __deepcopy__(self, _: Any) -> Self:
        """A callback's copy of the model lies on the same ranks."""
        return self


def _host_backend() -> str | None:
    return "gloo" if "nccl" in dist.get_backend() else None
