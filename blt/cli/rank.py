"""Runs a job on all its ranks. As a program, it is one of the ranks that it starts."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import torch.distributed as dist

from blt.cli.console import mistakes_explained, set_up_logging
from blt.cli.importing import import_quickly
from blt.errors import BLTError
from blt.files import read_json, write_json
from blt.training import launch
from blt.training.config import Hardware, RunConfig


def run_on_ranks(verb: str, values: dict[str, Any], hardware: Hardware) -> None:
    count = launch.local_ranks(hardware)
    if count == 1 or launch.is_launched():
        _work(verb, values)
        return
    with tempfile.TemporaryDirectory() as folder:
        write_json(job := Path(folder, "job.json"), {"verb": verb, "values": values, "path": sys.path})
        status = launch.spawn([sys.executable, "-c", _RANK_PROGRAM, str(job)], count)
    if status - 128 in launch.STOP_SIGNALS:
        sys.exit(status)
    if status:
        raise BLTError(f"A rank exited with status {status}.")


# Ranks import what their parent would: this package from a clone, and the user's patcher.
_RANK_PROGRAM = """
import json, pathlib, sys
sys.path[:] = json.loads(pathlib.Path(sys.argv[1]).read_bytes())["path"]
from blt.cli.rank import main
main()
"""


def _work(verb: str, values: dict[str, Any]) -> None:
    if verb == "eval":
        from blt.cli.eval import evaluate

        evaluate(values)
        return
    stage = import_quickly("blt.training.stage")
    set_up_logging()  # Importing Lightning has reset its loggers.
    config = RunConfig.from_plain(values)
    stage.train(config) if verb == "train" else stage.prepare(config)


def main() -> None:
    job = read_json(Path(sys.argv[1]))
    with mistakes_explained():
        _work(job["verb"], job["values"])
    dist.destroy_process_group()
