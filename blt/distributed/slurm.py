"""What SLURM's variables say about this process."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from blt.errors import require

_SHELL_OF_SALLOC = "4294967290"  # The id of that step.


def job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def is_requeued() -> bool:
    return int(os.environ.get("SLURM_RESTART_COUNT", 0)) > 0


def is_interactive() -> bool:
    """Whether a person started this process, in a shell that belongs to a job."""
    return _has_terminal() or os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")


def rank_variables() -> dict[str, str]:
    """Those that torchrun would set, if srun started this process as one of several."""
    if not _is_one_of_several():
        return {}
    step = os.environ
    tasks, nodes = int(step["SLURM_STEP_NUM_TASKS"]), int(step["SLURM_STEP_NUM_NODES"])
    # Neither the steps of one job nor jobs with nearby ids get the same.
    port = 15000 + (int(step["SLURM_JOB_ID"]) + 1009 * int(step["SLURM_STEP_ID"])) % 10000
    values = {
        "MASTER_ADDR": step.get("MASTER_ADDR", _first_of(step["SLURM_STEP_NODELIST"])),
        "MASTER_PORT": step.get("MASTER_PORT", port),
        "WORLD_SIZE": tasks,
        "RANK": step["SLURM_PROCID"],
        "LOCAL_RANK": step["SLURM_LOCALID"],
        "GROUP_RANK": step["SLURM_NODEID"],
        "LOCAL_WORLD_SIZE": tasks // nodes,
    }
    return {key: str(value) for key, value in values.items()}


def require_even_nodes() -> None:
    counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # As in 8(x3),4.
    require(
        "," not in counts or not _is_one_of_several(),
        f"Training needs as many tasks on each node, and SLURM has started {counts}. Set --ntasks-per-node.",
    )


def _first_of(nodes: str) -> str:
    """As in gpu[07-09,12],cpu1."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).partition(",")[0]


def _is_one_of_several() -> bool:
    """A shell inherits the variables of its step, and passes them on to whatever it starts or submits."""
    step = os.environ
    if int(step.get("SLURM_STEP_NUM_TASKS", 1)) == 1 or step.get("SLURM_STEP_ID") == _SHELL_OF_SALLOC:
        return False
    is_the_task = step.get("SLURM_TASK_PID") == str(os.getpid()) and not hasattr(sys, "ps1")
    in_a_shell = "SLURM_PTY_PORT" in step and _has_terminal() and not is_the_task
    return not in_a_shell and not _in_a_batch_script()


def _has_terminal() -> bool:
    try:
        Path("/dev/tty").open("rb", buffering=0).close()
    except OSError:
        return False
    return True


def _in_a_batch_script() -> bool:
    with suppress(KeyError, psutil.Error):
        task = psutil.Process(int(os.environ["SLURM_TASK_PID"]))
        return any(Path(word).name == "slurm_script" for word in task.cmdline())
    return False
