"""Whole training commands on a GPU: a step never waits for it, and all ranks keep one order of collectives."""

from functools import cache, partial

import pytest
import torch
import torch.distributed as dist

import blt
from blt.training import fit
from tests import commands, simulated_gpu
from tests.commands import logged, read_json, start, training, wait
from tests.gpu import watching

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

COMMON = (*watching.KEYS, "trainer.workers=0", "trainer.valid_bytes=256", "trainer.final_valid_bytes=256")
BLT = ("stage=blt", "patcher=space", "optimizer.eps=1e-5")
# Five rows, one to a pass. On two ranks, one pass is a filler.
IN_PASSES = ("trainer.batch_bytes=640", "trainer.micro_batch_bytes=128")
SPARSE = "optimizer.sparse_hash_updates=true"
RECIPES = {
    "adamw": (*BLT, "trainer.batch_bytes=256"),
    "muon_sparse_accumulated": (*BLT, *IN_PASSES, "optimizer=muon", SPARSE),
    "lora": ("stage=blt", "init_from=base", "optimizer.eps=1e-5", *IN_PASSES, "optimizer.lora_rank=2"),
    "a_rank_with_no_rows": (*BLT, "trainer.batch_bytes=128", SPARSE, "optimizer.average_steps=3"),
}
SMALL = ("trainer.batch_bytes=256", "model.context=128", "optimizer=muon", SPARSE)
MODELS = {
    "stored_entropies": ("entropy.max_steps=2", "patcher.threshold=5.2", "trainer.batch_bytes=256"),
    "lean": (*SMALL, "model=blt_lean", "model.ngrams.rows=101", "patcher=space", "objective=tempered"),
    "megabyte": (*SMALL, "model=megabyte_micro"),
    "hnet_by_rule": (*SMALL, "model=hnet_micro", "patcher=space"),
    "tokens": (*SMALL, "model=token_ngrams_tiny", "model.vocab_size=300", "model.ngrams.rows=101"),
    "loader_workers": (*BLT, *IN_PASSES, SPARSE, "trainer.workers=1"),
    "compiled": (*BLT, *IN_PASSES, SPARSE, "trainer.compile=true"),
}

needs_simulation = pytest.mark.skipif(
    not simulated_gpu.is_on(), reason="only the simulated GPU lists collectives and contexts"
)


@pytest.fixture
def base(recipe):
    if "init_from=base" in RECIPES[recipe]:
        blt.build("experiment=smoke", "patcher=space").save("base")


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory, corpus):
    @cache
    def run_of(recipe):
        run = tmp_path_factory.mktemp("cpu") / "run"
        commands.train(corpus, *COMMON, *RECIPES[recipe], f"run_dir={run}")
        return run

    return run_of


def assert_trained_as(expected):
    assert logged("run", "loss") == pytest.approx(logged(expected, "loss"), abs=0.02)
    assert logged("run", "grad_norm") == pytest.approx(logged(expected, "grad_norm"), rel=0.03)


def train_watched(corpus, monkeypatch, keys):
    watching.watch(monkeypatch.setattr)
    try:
        commands.train(corpus, *COMMON, *keys, "trainer.accelerator=cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return read_json("seen-0.json")


@pytest.mark.parametrize("recipe", RECIPES)
def test_one_rank_never_waits(corpus, base, on_the_cpu, monkeypatch, recipe):
    expected = on_the_cpu(recipe)
    seen = train_watched(corpus, monkeypatch, RECIPES[recipe])
    assert seen["routing_threads"] == (["lookahead_0"] if SPARSE in RECIPES[recipe] else [])
    assert_trained_as(expected)


@pytest.mark.parametrize("model", MODELS)
def test_no_model_waits_and_each_runs_flash_attention(corpus, monkeypatch, capsys, model):
    assert set(train_watched(corpus, monkeypatch, MODELS[model])["routing_threads"]) <= {"lookahead_0"}
    assert "bfloat16, attention back end: flash." in capsys.readouterr().err.rpartition("The first pass")[2]


def test_the_watch_would_notice_a_wait(corpus, monkeypatch):
    with pytest.raises(RuntimeError, match="synchronizing"):
        train_watched(corpus, monkeypatch, (*SMALL, "model=hnet_micro"))


def _watch_with_small_buckets():
    """So that DDP reduces during the backward pass, and splits a compiled graph, as it does for a large model."""
    fit.UntimedDDP = partial(fit.UntimedDDP, bucket_cap_mb=0.05)
    dist._DEFAULT_FIRST_BUCKET_BYTES = 10_000
    watching.watch()


@needs_simulation
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize(
    ("recipe", "compiles"), [*((each, False) for each in RECIPES), ("muon_sparse_accumulated", True)]
)
def test_two_ranks_never_wait_and_keep_one_order(corpus, base, on_the_cpu, strategy, recipe, compiles):
    keys = (*COMMON, *RECIPES[recipe], f"trainer={strategy}", f"trainer.compile={compiles}")
    arguments = training(corpus, *keys, "trainer.accelerator=cuda")
    assert wait(start(arguments, 2, before=_watch_with_small_buckets), seconds=400) == [0, 0]
    seen = [read_json(f"seen-{rank}.json") for rank in (0, 1)]
    assert seen[0]["collectives"] == seen[1]["collectives"]
    assert len({each.rpartition(" ")[2] for each in seen[0]["collectives"]}) > 1  # Groups.
    for rank, each in enumerate(seen):
        assert each["routing_threads"] == ["lookahead_0"]
        assert each["threads_that_waited"] == ["MainThread"]
        assert each["devices"] == [rank]
    assert_trained_as(on_the_cpu(recipe))


def _over_gloo():
    """NCCL refuses two ranks on one GPU."""
    join = dist.init_process_group
    dist.init_process_group = lambda _, timeout, device_id: join("cpu:gloo,cuda:gloo", timeout=timeout)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_ranks_that_share_one_gpu_train_as_the_cpu_does(corpus, on_the_cpu, strategy):
    recipe = "muon_sparse_accumulated"
    arguments = training(corpus, *COMMON, *RECIPES[recipe], f"trainer={strategy}", "trainer.accelerator=cuda")
    assert wait(start(arguments, 2, per_node=1, before=_over_gloo)) == [0, 0]
    assert_trained_as(on_the_cpu(recipe))
