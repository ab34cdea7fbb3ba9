"""The micro-batch and compiling, where the command leaves them to the run."""

from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from blt.training import auto_settings
from blt.training import model as training_model
from tests import commands
from tests.commands import logged, read_json

KEYS = ("stage=blt", "patcher=space", "trainer.batch_bytes=1024", "trainer.log_every=1", "trainer.workers=0")
ON_A_GPU = (*KEYS, "trainer.accelerator=cuda", "trainer.checkpoint_every=2", "trainer.final_valid_bytes=256")


def plan(*keys):
    commands.blt("plan", "stage=blt", "patcher=space", *keys, "output=plan.json")
    return read_json("plan.json")


def chosen(run="run"):
    trainer = read_json(Path(run, "run.json"))["config"]["trainer"]
    return trainer["micro_batch_bytes"], trainer["compile"]


@pytest.mark.slow
def test_the_micro_batch_is_the_largest_that_fits_any_text():
    keys, sizes = ("model=blt_base", "trainer.batch_bytes=1_048_576"), []
    for gpu, memory in (("rtx_4090", 24), ("h100", 80), ("h200", 141)):
        found = plan(*keys, f"gpu={gpu}")
        sizes.append(size := found["run"]["micro_batch_bytes"])
        assert size == found["verdict"]["micro_batch_bytes"]
        assert found["memory_gb_per_device"]["ddp"]["at_one_patch_a_byte"] <= 0.9 * memory
        larger = plan(*keys, f"trainer.micro_batch_bytes={2 * size}")["memory_gb_per_device"]["ddp"]
        assert larger["at_one_patch_a_byte"] > 0.9 * memory
    assert sizes[0] < sizes[1] < sizes[2] <= 131_072
    assert plan(*keys, "trainer.accelerator=cpu")["run"]["micro_batch_bytes"] == 16_384


@pytest.mark.slow
def test_only_a_long_run_on_a_gpu_compiles_and_the_plan_says_whence_its_rate():
    keys = ("model=blt_base", "trainer.batch_bytes=131072")
    short, long = (plan(*keys, f"trainer.max_steps={steps}") for steps in (1000, 10_000))
    assert (short["run"]["compile"], long["run"]["compile"]) == (False, True)
    assert "H200, without compiling" in short["time"]["rate_from"]
    assert "H200, compiled" in long["time"]["rate_from"]
    assert long["time"]["bytes_per_second"] == pytest.approx(
        1.5 * short["time"]["bytes_per_second"], rel=0.01
    )
    for key in ("trainer.accelerator=cpu", "trainer.deterministic=true", "trainer.compile=false"):
        assert not plan(*keys, "trainer.max_steps=10_000", key)["run"]["compile"]
    own = plan(*keys, "flops_per_second=1e14")
    assert own["time"]["rate_from"] == "your measurement"
    assert own["time"]["bytes_per_second"] == pytest.approx(1e14 / own["flops_per_byte"]["training"])


def test_a_cpu_run_takes_fixed_values_and_its_resume_keeps_a_smaller_micro_batch(corpus):
    commands.train(corpus, *KEYS, "run_dir=plain")
    assert chosen("plain") == (16_384, False)
    commands.train(corpus, *KEYS, "trainer.checkpoint_every=2", "trainer.micro_batch_bytes=256")
    unbroken = commands.weights("run")
    commands.take_back("run", 2)
    commands.train(corpus, *KEYS, "trainer.checkpoint_every=2")
    assert (chosen(), commands.weights("run")) == ((256, False), unbroken)


def with_memory(monkeypatch, rows):
    """A GPU that holds so many rows of a pass. Returns what the plan then says."""
    needed = plan(
        "experiment=smoke", *KEYS, "trainer.accelerator=cuda", f"trainer.micro_batch_bytes={128 * rows}"
    )
    gb = needed["memory_gb_per_device"]["ddp"]["at_one_patch_a_byte"] / 0.9 * 1.001
    cuda = SimpleNamespace(get_device_properties=lambda _: SimpleNamespace(total_memory=gb * 1e9))
    monkeypatch.setattr(auto_settings, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    return plan("experiment=smoke", *KEYS, "trainer.accelerator=cuda", f"gpu.memory_gb={gb}")["run"]


@pytest.mark.gpu
def test_the_micro_batch_follows_the_memory_and_a_resume_keeps_it_while_it_fits(corpus, monkeypatch):
    commands.train(corpus, *ON_A_GPU, "run_dir=whole")
    assert chosen("whole") == (1024, False)
    assert with_memory(monkeypatch, 4)["micro_batch_bytes"] == 512
    for rows, expected in ((4, 512), (8, 512), (2, 256)):
        with_memory(monkeypatch, rows)
        commands.train(corpus, *ON_A_GPU)
        assert chosen() == (expected, False)
        assert logged("run", "train_bytes") == logged("whole", "train_bytes")
        assert logged("run", "loss") == pytest.approx(logged("whole", "loss"), abs=0.01)
        commands.take_back("run", 2)


@pytest.mark.gpu
def test_a_long_run_compiles_if_it_can_and_a_resume_keeps_that(corpus, monkeypatch, capsys):
    compiled = []
    monkeypatch.setattr(training_model, "compile_layers", compiled.append)  # It has tests of its own.
    with monkeypatch.context() as long_run:
        long_run.setattr(auto_settings, "_SECONDS_WORTH_COMPILING", 0.1)
        commands.train(corpus, *ON_A_GPU)
        assert (chosen()[1], len(compiled)) == (True, 1)
        long_run.setattr(torch, "compile", mock.Mock(side_effect=OSError("no Triton")))
        commands.train(corpus, *ON_A_GPU, "run_dir=plain")
        assert (chosen("plain")[1], len(compiled)) == (False, 1)
        assert "torch.compile fails here: no Triton" in capsys.readouterr().err
    commands.take_back("run", 2)
    commands.train(corpus, *ON_A_GPU)
    assert (chosen()[1], len(compiled)) == (True, 2)
