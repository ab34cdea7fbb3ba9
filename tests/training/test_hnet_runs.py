"""Runs whose model chooses its own patches."""

import json
import random
from pathlib import Path

import pytest

import blt
from blt.training.callbacks import patches
from blt.training.flops import Budget
from tests import commands
from tests.commands import logged, read_json, take_back, train, training, weights
from tests.distributed.test_sharding import COMMON, assert_same_run, run_on

SMALL = ("stage=blt", "model.context=128", "trainer.log_every=1")
TWO_STAGES = (
    "model=hnet2_micro",
    "model.encoder.mixer=[mamba2,convolution]",
    "model.encoder.layers=2",
    *SMALL,
)


def flops_at(*keys):
    """From the sizes that each step has logged."""
    cost, read = blt.load("run").model.config.flops_per_byte, logged("run", "train_bytes")
    sizes = [logged("run", key) for key in keys]
    return sum(
        3 * (read[step] - read.get(step - 1, 0)) * cost(*(each[step] for each in sizes)) for step in read
    )


def test_a_budget_pays_for_the_real_patches_and_the_schedule_follows_it(corpus, capsys):
    # Nothing pulls the router towards so long a target, so steps cost more than was planned.
    keys = (
        "patcher.patch_size=40",
        "model.ratio_weight=0",
        "model.latent.layers=6",
        "optimizer.schedule=wsd",
        "optimizer.decay_fraction=1",
        "optimizer.warmup_steps=0",
    )
    train(corpus, "model=hnet_micro", *SMALL, *keys, "trainer.max_flops=5e9", "trainer.max_steps=99")
    metrics, flops = read_json("run/metrics.json"), logged("run", "train_flops")
    cost = blt.load("run").model.config.flops_per_byte
    assert metrics["train_flops"] == pytest.approx(flops_at("patch_size"))
    assert 5e9 - flops[1] * 2 < metrics["train_flops"] <= 5e9
    assert metrics["steps"] < 0.8 * 5e9 / (3 * 1024 * cost(40))
    for step, lr in logged("run", "lr").items():
        assert lr == pytest.approx(3e-3 * (1 - flops.get(step - 1, 0) / 5e9))
    assert "patcher.patch_size has no effect" not in capsys.readouterr().err


def test_a_limit_on_passes_holds_beside_the_budget():
    budget = Budget(flops=100.0, expected_steps=8, most_steps=8)
    assert (budget.steps(2, 10.0), budget.spent(2, 10.0)) == (8, 0.25)
    assert (budget.steps(2, 50.0), budget.spent(2, 50.0)) == (4, 0.5)


@pytest.mark.parametrize(
    ("size", "progress", "fault"),
    [
        (2, 0.1, None),
        (1.1, 0.3, "collapsed"),
        (20, 0.3, "collapsed"),
        (3, 0.3, None),
        (3, 0.6, "drifted"),
        (4, 1, None),
    ],
)
def test_a_router_is_given_time_to_reach_its_target(size, progress, fault):
    assert patches.fault_of(size, 4.5, progress) == fault


@pytest.mark.slow
def test_two_stages_are_logged_warned_of_and_shown(corpus, capsys, monkeypatch):
    monkeypatch.setattr(patches, "_FIRST_JUDGED_STEP", 1)
    train(corpus, *TWO_STAGES, "model.middle.patch_size=50", "watch.prompts=[def]", "watch.new_bytes=9")
    assert capsys.readouterr().err.count("the router has collapsed") == 1
    assert read_json("run/metrics.json")["train_flops"] == pytest.approx(
        flops_at("patch_size", "inner_patch_size")
    )
    assert list(Path("run/samples").glob("*.png"))
    commands.blt("patch", "checkpoint=run", "json=true", f"text={commands.TEXT[:100].decode()}")
    first, second = (each["lengths"] for each in json.loads(capsys.readouterr().out)["schemes"].values())
    assert first == [len(patch) for patch in blt.load("run").patches(commands.TEXT[:100])]
    assert sum(second) == 100
    assert 1 < len(second) < len(first)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    "model",
    [
        (
            *TWO_STAGES,
            "patcher=learned",
            "model.ngrams.sizes=[3]",
            "trainer.max_flops=3.5e9",
            "optimizer.eps=1e-3",
        ),
        (
            "model=token_ngrams_tiny",
            "stage=baseline",
            "model.context=128",
            "model.vocab_size=300",
            "optimizer.eps=1e-3",
        ),
        ("patcher=strided", "model.ngrams.recall=[1,3]", "optimizer.eps=1e-3"),
    ],
    ids=["hnet", "token_ngrams", "recall"],
)
def test_two_ranks_with_accumulation_equal_one_process_and_resume_exactly(corpus, layout, model):
    keys = (
        *COMMON,
        *model,
        "trainer.batch_bytes=640",
        "optimizer=muon",
        "optimizer.sparse_hash_updates=true",
    )
    arguments = [
        each for each in training(corpus, *keys, "trainer.keep_checkpoints=9") if each != "patcher=space"
    ]
    commands.blt(*arguments, "run_dir=alone", "trainer.micro_batch_bytes=9999")
    run_on(layout, arguments)
    assert_same_run("run", "alone")
    unbroken = weights("run")
    assert read_json("run/metrics.json")["steps"] > 3
    take_back("run", 3)
    run_on(layout, arguments)
    assert weights("run") == unbroken


@pytest.mark.slow
def test_a_run_is_repeated_from_its_config_continued_and_fine_tuned(corpus):
    train(corpus, "model=hnet_micro", *SMALL, "patcher.patch_size=3", "trainer.max_flops=3e9")
    commands.blt("train", "--config-path=run", "--config-name=config", "run_dir=again")
    assert weights("again") == weights("run")
    commands.blt("train", "continue_from=run", "trainer.max_flops=6e9", "run_dir=longer")
    commands.blt("train", "init_from=run", f"data.path={corpus}", "trainer.max_steps=2", "run_dir=tuned")
    assert 5e9 < read_json("longer/blt/metrics.json")["train_flops"] <= 6e9
    assert [blt.load(each).model.config.patch_targets for each in ("longer", "tuned")] == [(3,), (3,)]


@pytest.mark.slow
def test_random_bytes_stay_at_eight_bits():
    Path("noise.bin").write_bytes(random.Random(0).randbytes(200_000))
    train(
        "noise.bin",
        "data.format=raw",
        *TWO_STAGES,
        "trainer.max_steps=80",
        "trainer.checkpoint_every=80",
        "trainer.log_every=10",
    )
    assert 7.98 < read_json("run/metrics.json")["valid_bpb"] < 8.15
    assert min(logged("run", "bpb").values()) > 7.98


@pytest.mark.slow
def test_the_preset_ends_near_its_target():
    run = blt.train(
        "model=hnet_micro", "run_dir=run", "trainer.accelerator=cpu", "trainer.final_valid_bytes=65536"
    )
    assert run.metrics["valid_patch_size"] == pytest.approx(4.5, rel=0.15)
