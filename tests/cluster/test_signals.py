"""Signals and kills at awkward moments."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from blt.distributed import ranks
from blt.training.callbacks import model_folders
from tests.cluster.holding import held, holding
from tests.cluster.slurm import until
from tests.commands import ROOT, refusal, start, training, wait, weights

pytestmark = pytest.mark.slow

SPACE = ("stage=blt", "patcher=space", "trainer=fsdp")


def _signal_during(function):
    original = getattr(model_folders, function)

    def signalled(*arguments):
        if ranks.rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return original(*arguments)

    setattr(model_folders, function, signalled)


def test_sigterm_during_the_final_validation_or_the_models_write_stops_both_ranks(corpus):
    arguments = training(corpus, *SPACE)
    for function, is_written in (("score", False), ("describe", True)):
        assert wait(start(arguments, 2, before=partial(_signal_during, function))) == [143, 143]
        assert Path("run/model").exists() == is_written
        assert not Path("run/metrics.json").exists()
    assert wait(start(arguments, 2)) == wait(start([*arguments, "run_dir=unbroken"], 2)) == [0, 0]
    assert weights("run") == weights("unbroken")


def _has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    "launcher",
    [[], ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]],
    ids=["own", "torchrun"],
)
def test_ranks_and_their_loaders_end_with_a_killed_launcher(corpus, launcher):
    keys = training(corpus, *SPACE, "trainer.devices=2", "trainer.workers=1", *holding(2))[1:]
    command = [sys.executable, *launcher, ROOT / "train.py", *keys]
    parent = subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)})
    until(lambda: len(held(2)) == 2 or parent.poll() is not None)
    family = psutil.Process(parent.pid).children(recursive=True)
    assert len(family) >= 4
    parent.kill()
    parent.wait()
    try:
        until(lambda: all(map(_has_ended, family)), seconds=10)
    finally:
        for process in family:
            if not _has_ended(process):
                process.kill()


def test_a_submitit_job_with_no_requeue_left_saves_and_names_the_remedy(corpus, capsys, monkeypatch):
    from submitit.local.local import LocalExecutor

    monkeypatch.setattr(LocalExecutor.__init__, "__defaults__", (0, *LocalExecutor.__init__.__defaults__[1:]))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    launcher = ("hydra/launcher=submitit_local", "hydra.launcher.timeout_min=5")
    arguments = training(corpus, *SPACE, *launcher, "+callbacks.end._target_=tests.cluster.holding.TimeIsUp")
    assert "Raise hydra.launcher.timeout_min" in refusal(capsys, *arguments, "-m")
    assert [int(each.stem[5:]) for each in Path("run/0/checkpoints").glob("step_*")] == [1]
