"""What a command makes of the variables that SLURM gives it."""

import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from blt.distributed import launch, slurm
from blt.distributed.launch import Hardware
from tests.commands import blt, refusal, slurm_task, stages, train, training

SPACE = ("stage=blt", "patcher=space")


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(slurm, "_has_terminal", lambda: False)
    with mock.patch.dict(os.environ):
        yield


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("b3", "b3"), ("gpu[07-09,12],cpu1", "gpu07"), ("a-1,b[2-3]", "a-1"), ("r[1,3]n[02-04]", "r1n02")],
)
def test_ranks_meet_on_the_first_node_of_their_step(nodes, first):
    os.environ.update(slurm_task(1, 2, 1), SLURM_NODELIST=f"other,{nodes}", SLURM_STEP_NODELIST=nodes)
    launch.adopt_slurm_ranks()
    assert os.environ["MASTER_ADDR"] == first


def test_an_interactive_shell_is_one_process_with_a_new_folder_each_time(monkeypatch):
    monkeypatch.setattr(slurm, "_has_terminal", lambda: True)
    os.environ.update(slurm_task(0, 8, 8), SLURM_PTY_PORT="4000", SLURM_JOB_NAME="zsh")
    launch.adopt_slurm_ranks()
    assert launch.all_ranks(Hardware()) == 1
    assert stages(*SPACE)[0].run_dir != stages(*SPACE)[0].run_dir


def test_one_task_on_each_node_warns_once_of_the_idle_gpus(monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(launch, "_cuda_problem", lambda: None)
    launch._warn_of_idle_gpus.cache_clear()
    os.environ.update(slurm_task(0, 2, 1))
    launch.adopt_slurm_ranks()
    assert launch.local_ranks(Hardware(devices=1)) == 1
    assert not caplog.messages
    assert [launch.local_ranks(Hardware(devices="auto")) for _ in range(2)] == [1, 1]
    (warning,) = caplog.messages
    assert "1 of each node's 8 GPUs" in warning
    assert "--ntasks-per-node=8" in warning


def test_nodes_with_unequal_numbers_of_tasks_are_refused(corpus, capsys):
    os.environ.update(slurm_task(0, 3, 2), SLURM_STEP_TASKS_PER_NODE="2,1")
    assert "Set --ntasks-per-node" in refusal(capsys, *training(corpus))


@pytest.mark.slow
def test_each_command_of_a_batch_job_has_its_own_folder_and_finds_it_again():
    os.environ.update(SLURM_JOB_ID="77")
    Path("own/experiment").mkdir(parents=True)

    def folder(seed):
        Path("own/experiment/mine.yaml").write_text(f"# @package _global_\nseed: {seed}\n")
        return stages(*SPACE, "--config-dir=own", "experiment=mine")[0].run_dir.name

    assert stages(*SPACE)[0].run_dir == Path("outputs/blt/slurm-77")
    assert [folder(seed) for seed in (1, 2, 1)] == ["slurm-77-2", "slurm-77-3", "slurm-77-2"]


@pytest.mark.slow
def test_a_requeued_script_passes_over_the_runs_and_sweeps_that_it_has_finished(corpus, capsys):
    def script():
        for rate in (0.01, 0.02):
            keys = (*SPACE, "run_dir=null", f"optimizer.lr={rate}")
            train(corpus, *keys)
            blt(*training(corpus, *keys), "-m")
        return {str(file.parent): file.read_text() for file in Path("outputs").rglob("metrics.json")}

    os.environ.update(SLURM_JOB_ID="77")
    finished = script()
    folders = ["blt/slurm-77", "blt/slurm-77-2", "sweep/slurm-77/0", "sweep/slurm-77-2/0"]
    assert finished.keys() == {f"outputs/{each}" for each in folders}
    os.environ.update(SLURM_RESTART_COUNT="1")
    assert script() == finished
