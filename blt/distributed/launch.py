"""Counts a job's ranks, and joins those that torchrun or SLURM has started."""

import logging
import os
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist

from blt.distributed import ranks, slurm
from blt.distributed.hardware import Hardware
from blt.distributed.signals import end_with_parent
from blt.errors import BLTError, first_line, require

log = logging.getLogger(__name__)

_MOST_CPU_RANKS = max(os.cpu_count() or 1, 64)
# Ranks wait for each other while one of them fits a tokenizer or writes to a slow disk.
PATIENCE = timedelta(hours=1)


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
    native = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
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
