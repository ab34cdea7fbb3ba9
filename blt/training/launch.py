"""Starts ranks, and joins those started by us, by torchrun or by SLURM."""

import os
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from blt.errors import require
from blt.formats.locating import OUTPUTS, new_run_name
from blt.training.config import Hardware

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# Ranks wait for each other at the end of the entropy pass, and while rank 0 writes the model.
_PATIENCE = timedelta(hours=1)


def slurm_job() -> str | None:
    """The id of the batch job that this runs in. An interactive shell is not one."""
    interactive = os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
    return None if interactive else os.environ.get("SLURM_JOB_ID")


def is_launched() -> bool:
    """Whether this process is already one of several ranks."""
    # A batch script has SLURM_NTASKS too, but only srun sets up a step.
    in_batch_script = "SLURM_JOB_NODELIST" in os.environ and "SLURM_STEP_ID" not in os.environ
    tasks = int(os.environ.get("SLURM_NTASKS", 1))
    # In an interactive allocation, a step's tasks are ranks unless the step is the shell itself.
    in_step = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 and "SLURM_PTY_PORT" not in os.environ
    if "RANK" not in os.environ and (in_step or (slurm_job() and tasks > 1 and not in_batch_script)):
        _translate_slurm()
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def _translate_slurm() -> None:
    from lightning.fabric.plugins.environments.slurm import SLURMEnvironment

    job = os.environ
    first_node = SLURMEnvironment.resolve_root_node_address(job.get("SLURM_NODELIST", "127.0.0.1"))
    values = {
        "MASTER_ADDR": job.get("MASTER_ADDR", first_node),
        "MASTER_PORT": job.get("MASTER_PORT", 15000 + int(job["SLURM_JOB_ID"]) % 10000),
        "WORLD_SIZE": job["SLURM_NTASKS"],
        "RANK": job["SLURM_PROCID"],
        "LOCAL_RANK": job["SLURM_LOCALID"],
        "GROUP_RANK": job["SLURM_NODEID"],
        "LOCAL_WORLD_SIZE": int(job["SLURM_NTASKS"]) // int(job.get("SLURM_NNODES", 1)),
    }
    os.environ.update({key: str(value) for key, value in values.items()})


def default_run_dir(stage: str) -> Path:
    if job := slurm_job():
        return OUTPUTS / stage / f"slurm-{job}"  # A requeued job resumes.
    require(
        not is_launched(),
        "Under torchrun or an interactive srun, name a run_dir, so that all ranks use the same folder.",
    )
    return OUTPUTS / stage / new_run_name()


def device_type(hardware: Hardware) -> str:
    has_cuda = torch.cuda.device_count() > 0
    require(hardware.accelerator != "cuda" or has_cuda, "trainer.accelerator=cuda, but no GPU is visible.")
    return "cuda" if has_cuda and hardware.accelerator != "cpu" else "cpu"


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
        return started
    if hardware.devices == "auto":
        return gpus or 1
    require(
        hardware.devices <= (gpus or hardware.devices),
        f"trainer.devices={hardware.devices}, but {gpus} GPUs are visible.",
    )
    return hardware.devices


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
        on_gpu = device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo", timeout=_PATIENCE, device_id=device if on_gpu else None
        )
    return device


@contextmanager
def stop_signals_noted(received: list[int]) -> Iterator[None]:
    """SIGTERM and Ctrl-C are added to `received`, and stop nothing by themselves."""
    previous = {each: signal.signal(each, lambda number, _: received.append(number)) for each in STOP_SIGNALS}
    try:
        yield
    finally:
        for each, handler in previous.items():
            signal.signal(each, handler)


def spawn(command: list[str], count: int) -> int:
    """Run `command` as `count` ranks on this machine. Returns the first failure's exit status, or 0.

    Lightning's launcher would replay the command line, and so a whole sweep, in every rank.
    """
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1))} | dict(os.environ)
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GROUP_RANK": "0"}
    shared |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
    received: list[int] = []
    with stop_signals_noted(received):
        ranks = [
            subprocess.Popen(command, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
            for rank in range(count)
        ]
        while not any(statuses := [rank.poll() for rank in ranks]) and None in statuses:
            while received:
                number = received.pop()
                for rank in ranks:
                    rank.send_signal(number)
            time.sleep(0.05)
        # After a failure the others may be stuck in a collective, or about to explain it.
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline and any(rank.poll() is None for rank in ranks):
            time.sleep(0.05)
        for rank in ranks:
            rank.kill()
            rank.wait()
    status = next((status for status in statuses if status), 0)
    return 128 - status if status < 0 else status
