"""Runs the commands as a user would, but without paying for the imports each time."""

import argparse
import csv
import json
import multiprocessing
import os
import shutil
import signal
import sys
import textwrap
from pathlib import Path
from unittest import mock

import pytest

from blt import api
from blt.cli import main
from blt.cli.jobs import mistakes_explained
from blt.compose import compose
from blt.training.resolve import stages_of
from tests.ports import free_port

ROOT = Path(__file__).parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
TEXT = b"".join(Path(module.__file__).read_bytes() for module in (textwrap, argparse, csv))
QUICK = (
    "experiment=smoke",
    "trainer.accelerator=cpu",
    "trainer.progress_bar=false",
    "trainer.final_valid_bytes=2048",
)


def blt(*arguments):
    with mock.patch.object(sys, "argv", ["blt", *map(str, arguments)]):
        main()


def training(corpus, *overrides):
    """The arguments of a very short run. Later overrides replace earlier ones."""
    arguments = [*QUICK, f"data.path={corpus}", "run_dir=run", "trainer.max_steps=4", *overrides]
    return ["train", *{str(each).partition("=")[0]: each for each in arguments}.values()]


def train(corpus, *overrides):
    """Through `blt.train`, which composes its config once where the command does so twice."""
    with mistakes_explained():
        api.train(*map(str, training(corpus, *overrides)[1:]))


def stages(*overrides):
    return stages_of(compose("train", overrides))


def refusal(capsys, *arguments):
    """The message with which the command fails."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as failure:
        blt(*arguments)
    assert failure.value.code == 1
    printed = capsys.readouterr().err
    assert "Traceback" not in printed
    message = printed[printed.rindex("Error: ") :]
    assert len(message.splitlines()) <= 2
    return message


def read_json(path):
    return json.loads(Path(path).read_text())


def edit_json(path, change):
    """As someone would who means it, and so removes the checksum."""
    values = read_json(path)
    values.pop("crc32", None)
    Path(path).write_text(json.dumps(change(values) if callable(change) else values | change))


def logged(run, column):
    with (Path(run) / "metrics.csv").open() as file:
        return {int(row["step"]): float(row[column]) for row in csv.DictReader(file) if row.get(column)}


def weights(run):
    return (Path(run) / "model" / "model.safetensors").read_bytes()


def take_back(run, step):
    """Leaves a finished run as a kill would have, just after the checkpoint of that step."""
    Path(run, "metrics.json").unlink()
    for folder in (Path(run, "model"), *Path(run).glob("checkpoints/step_*")):
        if folder.name == "model" or int(folder.stem.removeprefix("step_")) > step:
            shutil.rmtree(folder)


def stop_at(step, monkeypatch=None):
    """Makes the process send itself SIGTERM during that step."""
    from blt.training.module import Module

    original = Module.training_step

    def training_step(self, *arguments):
        if self.global_step + 1 == step:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(self, *arguments)

    (monkeypatch.setattr if monkeypatch else setattr)(Module, "training_step", training_step)


def _as_rank(arguments, environment, folder, before):
    os.environ.update(environment)
    os.chdir(folder)
    if before:
        before()
    blt(*arguments)


def slurm_task(rank, ranks, per_node):
    """What srun tells a task."""
    node, local = divmod(rank, per_node)
    job = {"JOB_ID": 77, "JOB_NAME": "job", "NTASKS": ranks, "PROCID": rank, "LOCALID": local, "NODEID": node}
    step = {"ID": 0, "NUM_TASKS": ranks, "NUM_NODES": ranks // per_node, "NODELIST": "localhost"}
    values = job | {f"STEP_{key}": value for key, value in step.items()}
    return {f"SLURM_{key}": str(value) for key, value in values.items()}


def start(arguments, ranks=1, per_node=None, before=None, slurm=False):
    """Processes with the environment that torchrun or srun would give. `before` runs in each first."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["blt.cli.train", "blt.cli.eval", "blt.training.fit", "tests.commands", "torch._dynamo"]
    )
    per_node, port, processes = per_node or ranks, free_port(), []
    for rank in range(ranks):
        node, local = divmod(rank, per_node)
        values = {
            "RANK": rank,
            "WORLD_SIZE": ranks,
            "LOCAL_RANK": local,
            "GROUP_RANK": node,
            "LOCAL_WORLD_SIZE": per_node,
        }
        if slurm:
            values = slurm_task(rank, ranks, per_node)
        values |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        environment = {key: str(value) for key, value in values.items()}
        processes.append(context.Process(target=_as_rank, args=(arguments, environment, Path.cwd(), before)))
        processes[-1].start()
    return processes


def wait(processes, seconds=120):
    try:
        for process in processes:
            process.join(seconds)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()
