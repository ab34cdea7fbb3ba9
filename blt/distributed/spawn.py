"""Runs a job on all its ranks, and starts them through torchrun unless something else has.

Lightning's launcher would replay the command line, and so a whole sweep, in every rank.
"""

import json
import logging
import os
import pickle
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import cloudpickle
import torch
import torch.distributed as dist

from blt.distributed import launch
from blt.distributed.launch import Hardware
from blt.distributed.signals import STOP_SIGNALS, end_with_parent, handlers_restored
from blt.errors import BLTError, first_line
from blt.io.console import explanation, set_up_logging

_SECONDS_TO_SAVE = 600
_SECONDS_AFTER_A_FAILURE = 10
# Ranks import what their parent would: this package from a clone, and the user's modules.
_PROGRAM = """
import json, pathlib, sys
folder = pathlib.Path(sys.argv[1])
sys.path[:] = json.loads((folder / "path.json").read_bytes())
from blt.distributed.spawn import as_rank
as_rank(folder, int(sys.argv[2]))
"""


def run_on_ranks(job: Callable[[], None], hardware: Hardware) -> None:
    if will_spawn(hardware):
        _spawn(packed(job), launch.local_ranks(hardware))
    else:
        job()


def will_spawn(hardware: Hardware) -> bool:
    return launch.local_ranks(hardware) > 1 and not launch.is_launched()


def packed(value: object) -> bytes:
    """Unlike pickle, this also carries classes that a script or a notebook defines."""
    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise BLTError(
            f"{type(value).__name__} cannot be sent to the other ranks: {first_line(error)}\n"
            "Make that attribute in a hook such as setup, or name the class by _target_ in the config."
        ) from None


def _spawn(job: bytes, count: int) -> None:
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    environment = {
        "OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1)),
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": str(_SECONDS_TO_SAVE),
    }
    logging.getLogger("torch.distributed.elastic").setLevel(logging.CRITICAL)
    for name in ("agent.server.api", "multiprocessing.api"):
        logging.getLogger(f"torch.distributed.elastic.{name}").setLevel(logging.CRITICAL)
    passed_on = (*STOP_SIGNALS, signal.SIGHUP, signal.SIGQUIT)
    with tempfile.TemporaryDirectory() as name, handlers_restored(*passed_on), ExitStack() as scope:
        for key in environment.keys() - os.environ.keys():
            os.environ[key] = environment[key]
            scope.callback(os.environ.pop, key)  # The next job may have another number of ranks.
        folder = Path(name)
        (folder / "job.pickle").write_bytes(job)
        (folder / "path.json").write_text(json.dumps(sys.path), "utf-8")
        options = [
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={count}",
            f"--log-dir={folder}",
            f"--signals-to-handle={','.join(each.name for each in passed_on)}",
        ]
        try:
            torchrun.run(
                torchrun.parse_args(
                    [*options, "--no-python", sys.executable, "-c", _PROGRAM, name, str(os.getpid())]
                )
            )
        except SignalException as stop:
            sys.exit(128 + stop.sigval)
        except ChildFailedError as failed:
            causes = sorted(folder.glob("failure-*"), key=lambda file: file.stat().st_mtime_ns)
            if causes:
                raise BLTError(causes[0].read_text("utf-8")) from None
            status = failed.get_first_failure()[1].exitcode
            status = 128 - status if status < 0 else status
            if status - 128 in STOP_SIGNALS:
                sys.exit(status)
            raise BLTError(f"A rank exited with status {status}.") from None


def as_rank(folder: Path, parent: int) -> None:
    set_up_logging(launch.is_first())
    end_with_parent(parent, partial(_outlasts_a_failure, folder))
    try:
        pickle.loads((folder / "job.pickle").read_bytes())()
    except Exception as error:
        # One rank's failure breaks the others' collectives, and their tracebacks would bury its cause.
        is_cause, rank = not any(folder.glob("failure-*")), os.environ["RANK"]
        cause = explanation(error)
        (folder / f"failure-{rank}").write_text(cause or f"Rank {rank} failed: {first_line(error)}", "utf-8")
        if is_cause and cause is None:
            raise
        sys.exit(1)
    dist.destroy_process_group()


def _outlasts_a_failure(folder: Path) -> bool:
    """A rank puts off stop signals, so it would wait for one that has failed."""
    if has_failed := any(folder.glob("failure-*")):
        time.sleep(_SECONDS_AFTER_A_FAILURE)
    return has_failed
