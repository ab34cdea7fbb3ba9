"""Sharded tables and weights: the same results as one process's, for less traffic and memory."""

import itertools
import os
import shutil
import subprocess
import sys
import time
from functools import cache, partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch import Callback
from safetensors.torch import load_file

from blt.data import entropy_store
from blt.distributed import ranks
from blt.training import optimizer
from blt.training.checkpoints import BackgroundWriter
from blt.training.run_folder import Run
from tests import commands
from tests.commands import ROOT, logged, read_json, start, training, wait, weights

pytestmark = pytest.mark.slow

COMMON = (
    *("stage=blt", "patcher=space", "model.ngrams.rows=1001", "trainer.micro_batch_bytes=128"),
    *("trainer.max_steps=6", "trainer.log_every=1", "trainer.valid_every=2", "trainer.valid_bytes=512"),
    "trainer.checkpoint_every=3",
    # With a smaller eps, Adam turns the rounding of a gradient near zero into a whole step of that weight.
    "optimizer.eps=1e-5",
)
RECIPES = {
    # Five rows take several passes, of which some are fillers.
    "adamw": ("trainer.batch_bytes=640",),
    "muon_sparse": ("trainer.batch_bytes=640", "optimizer=muon", "optimizer.sparse_hash_updates=true"),
    "one_row": ("trainer.batch_bytes=128", "optimizer.sparse_hash_updates=true", "optimizer.average_steps=3"),
}
# Ranks, ranks on each node, and keys.
LAYOUTS = {
    "ddp": (2, 2, "trainer=ddp"),
    "fsdp": (2, 2, "trainer=fsdp"),
    "two_nodes": (2, 1, "trainer=fsdp"),
    "replicated": (4, 2, "trainer=fsdp", "trainer.replicate_nodes=true"),
    "whole_tables": (2, 2, "trainer=fsdp", "trainer.shard_tables=false"),
}


@pytest.fixture(scope="module")
def alone(tmp_path_factory, corpus):
    @cache
    def run_of(recipe):
        run = tmp_path_factory.mktemp("alone") / "run"
        commands.train(corpus, *COMMON, *RECIPES[recipe], f"run_dir={run}", "trainer.micro_batch_bytes=9999")
        return run

    return run_of


def run_on(layout, arguments, before=None):
    world, per_node, *keys = LAYOUTS[layout]
    assert wait(start([*arguments, *keys], world, per_node, before)) == [0] * world


def assert_same_run(run, expected):
    for column in ("loss", "grad_norm", "valid_bpb"):
        assert len(logged(run, column)) >= 3
        assert logged(run, column) == pytest.approx(logged(expected, column), abs=1e-4)
    ours, theirs = (load_file(Path(each, "model", "model.safetensors")) for each in (run, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("layout", "recipe"),
    [
        *itertools.product(("ddp", "fsdp", "replicated"), RECIPES),
        ("two_nodes", "muon_sparse"),
        ("whole_tables", "adamw"),
    ],
)
def test_every_layout_equals_one_process_and_resumes_exactly(corpus, alone, layout, recipe):
    arguments = training(corpus, *COMMON, *RECIPES[recipe])
    run_on(layout, arguments)
    assert_same_run("run", alone(recipe))
    unbroken = weights("run")
    commands.take_back("run", 3)
    shutil.copytree("run", "moved")
    run_on(layout, arguments)
    assert weights("run") == unbroken
    commands.blt(*arguments, "run_dir=moved")
    assert_same_run("moved", alone(recipe))


def _count_matrices():
    orthogonalize = optimizer.orthogonalize

    def counting(matrices):
        with Path(f"matrices-{ranks.rank()}").open("a") as file:
            file.write("." * len(matrices))
        return orthogonalize(matrices)

    optimizer.orthogonalize = counting


@pytest.mark.parametrize("layout", ["ddp", "replicated"])
def test_each_matrix_is_orthogonalised_once(corpus, layout):
    arguments = training(corpus, *COMMON, "optimizer=muon", "trainer.max_steps=1")
    assert wait(start([*arguments, "run_dir=alone"], before=_count_matrices)) == [0]
    matrices = len(Path("matrices-0").rename("alone/count").read_text())
    run_on(layout, arguments, _count_matrices)
    counts = [len(file.read_text()) for file in Path().glob("matrices-*")]
    assert sum(counts) == matrices > max(counts)


def write_task():
    rows = (f'{{"query": "{n}", "choices": ["{n}", "a", "bb"], "gold": {n % 3}}}\n' for n in range(7))
    Path("task.jsonl").write_text("".join(rows))


@pytest.mark.parametrize("layout", ["ddp", "fsdp"])
def test_a_sharded_run_starts_from_a_model_and_is_watched(corpus, alone, layout):
    write_task()
    keys = [each for each in COMMON if not each.startswith(("model.", "patcher"))]
    keys += [
        f"init_from={alone('adamw')}",
        "watch.prompts=[def]",
        "watch.new_bytes=8",
        "watch.tasks=task.jsonl",
    ]
    commands.train(corpus, *keys, "run_dir=alone")
    run_on(layout, training(corpus, *keys))
    assert_same_run("run", "alone")
    samples = [
        {file.name: file.read_bytes() for file in Path(run).glob("samples/*.txt")} for run in ("run", "alone")
    ]
    assert samples[0] == samples[1] != {}


class OnTheFirstRank(Callback):
    def on_validation_end(self, trainer, module):
        if trainer.is_global_zero:
            module.lm.save(f"{trainer.world_size}/{trainer.global_step}")
            Path(f"text-{trainer.world_size}").write_bytes(module.lm.generate(b"def ", 8, temperature=0))


def test_under_ddp_a_callback_can_use_the_model_on_one_rank(corpus):
    arguments = training(corpus, *COMMON, f"+callbacks.first._target_={__name__}.OnTheFirstRank")
    commands.blt(*arguments, "run_dir=alone")
    run_on("ddp", arguments)
    assert Path("text-2").read_bytes() == Path("text-1").read_bytes()
    torch.testing.assert_close(
        *(load_file(f"{world}/6/model.safetensors") for world in (1, 2)), atol=1e-4, rtol=0
    )


class Corrupting(Callback):
    """Under two ranks, each step's first row is on the first rank alone."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.is_global_zero and trainer.global_step % 2:
            batch.inputs[5:20] = 101


def test_a_batch_that_one_rank_changes_after_it_was_routed_gets_its_own_rows(corpus):
    keys = ("trainer.batch_bytes=256", "trainer.micro_batch_bytes=256", "optimizer.sparse_hash_updates=true")
    arguments = training(corpus, *COMMON, *keys, f"+callbacks.noise._target_={__name__}.Corrupting")
    commands.blt(*arguments, "run_dir=alone")
    run_on("ddp", arguments)
    assert_same_run("run", "alone")


def test_evaluation_with_a_sharded_model_equals_one_process(corpus, trained):
    write_task()
    Path("answers.jsonl").write_text('{"context": "def ", "answer": "x"}\n' * 3)
    arguments = [
        "eval",
        f"checkpoint={trained}",
        f"data.path={corpus}/1?.txt",
        "batch_bytes=3000",
        "device=cpu",
    ]
    arguments += ["tasks=[task.jsonl,answers.jsonl]"]
    commands.blt(*arguments, "output=one.json")
    assert wait(start([*arguments, "output=three.json", "trainer=fsdp"], 3)) == [0] * 3
    one, three = read_json("one.json"), read_json("three.json")
    assert (three["bpb"], three["tasks"]) == (pytest.approx(one["bpb"], abs=1e-5), one["tasks"])


def _slow_second_rank():
    entropy_store._SECONDS_A_ROUND = 0.3
    file_of = entropy_store.atomic_file

    def slowly(path):
        time.sleep(0.1 if ranks.rank() else 0)
        with Path(f"blocks-{ranks.rank()}").open("a") as file:
            file.write(f"{path.name}\n")
        return file_of(path)

    entropy_store.atomic_file = slowly


def test_a_slow_rank_is_relieved_of_its_part_of_the_entropy_pass(corpus, trained):
    arguments = [
        "prepare",
        *commands.QUICK,
        f"data.path={corpus}",
        f"entropy_model={trained}/entropy_lm",
        "stage=blt",
    ]
    arguments += ["trainer.max_steps=20", "entropy_precision=fp32"]
    assert wait(start(arguments, 2, before=_slow_second_rank)) == [0, 0]
    fast, slow = (Path(f"blocks-{rank}").read_text().split() for rank in (0, 1))
    assert sorted(fast + slow) == sorted(file.name for file in Path(".cache").rglob("*.f16"))
    assert len(fast) > 1.5 * len(slow) > 0


def _fail_on_the_first_rank():
    def fail(*_):
        raise OSError("Stale file handle")

    Run.check_can_hold = fail


def test_an_error_on_the_first_rank_alone_ends_all(corpus):
    assert wait(start(training(corpus, *COMMON), 2, before=_fail_on_the_first_rank)) == [1, 1]


def _die_in_a_later_save():
    save = dcp.save

    def saving(state, checkpoint_id, **options):
        if list(checkpoint_id.parent.glob("step_*")) and ranks.rank() == 1:
            while 5 not in logged("run", "loss"):  # Training goes on meanwhile.
                time.sleep(0.05)
            os.kill(os.getpid(), 9)
        save(state, checkpoint_id=checkpoint_id, **options)

    dcp.save = saving


def test_a_kill_during_a_background_save_loses_no_checkpoint(corpus, alone):
    arguments = training(
        corpus, *COMMON, *RECIPES["adamw"], "trainer.checkpoint_every=2", "trainer.keep_checkpoints=1"
    )
    assert wait(start([*arguments, "trainer=fsdp"], 2, before=_die_in_a_later_save))[1] == -9
    assert [int(each.stem[5:]) for each in Path("run/checkpoints").glob("step_*")] == [2]
    run_on("fsdp", arguments)
    assert_same_run("run", alone("adamw"))


@pytest.mark.parametrize(("every", "is_reserved"), [(2, True), (4, False)])
def test_the_memory_of_a_background_save_is_there_from_the_start_if_one_will_come(
    corpus, monkeypatch, every, is_reserved
):
    sizes, check = [], BackgroundWriter.check
    monkeypatch.setattr(BackgroundWriter, "check", lambda self: sizes.append(len(self._copy)) or check(self))
    monkeypatch.setattr(BackgroundWriter, "wait", lambda self: self._thread and self._thread.join())
    commands.train(corpus, *COMMON, "trainer.max_steps=4", f"trainer.checkpoint_every={every}")
    assert len(set(sizes)) == 1
    assert bool(sizes[0]) == is_reserved


def benchmark(name, *options):
    command = [sys.executable, ROOT / "benchmarks" / f"{name}.py", *options, "--output=result.json"]
    subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
    return read_json("result.json")


def test_traffic_hardly_grows_with_the_tables_and_is_as_planned():
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "--map-root-user", "--net", "true"]).returncode
    ):
        pytest.skip("no network namespaces")
    results = benchmark("traffic", "--layouts", "fsdp", "ddp", "replicated_muon")
    assert max(results["fsdp"]["growth"], results["ddp"]["growth"]) <= 1.25
    for layout in ("fsdp", "ddp", "replicated_muon"):
        assert results[layout]["planned_over_sent"] == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("experiment", "passes", "units", "reductions"), [("paper_1b", 64, 35, 64), ("paper_8b", 4, 39, 1)]
)
def test_a_step_of_the_papers_runs_reads_nothing_from_the_device_and_moves_few_rows(
    experiment, passes, units, reductions
):
    result = benchmark("simulated_cluster", "--experiments", experiment)[experiment]
    assert result["collectives"] == {
        "allgather": passes * (2 * units + 1),
        "reducescatter": reductions * (units + 1),
        "alltoall": passes * 4,
        "allreduce": 2,
    }
    sent = result["sent_gb_per_rank"]
    assert sent["tables"] <= result["sent_gb_per_rank_with_whole_tables"]["tables"] / 5
    assert result["planned"]["sent_gb_per_rank"] == pytest.approx(sum(sent.values()), rel=0.05)


def test_the_simulation_would_notice_a_read_from_the_device(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    import simulated_cluster

    monkeypatch.setattr(optimizer.Optimizer, "scale_and_clip", lambda _, scale: scale.item())
    simulate = partial(simulated_cluster.simulate, "paper_1b", commands.TEXT, torch.device("cpu"))
    with pytest.raises(torch._subclasses.fake_tensor.DataDependentOutputException):
        simulate("model=blt_smoke", "trainer.batch_bytes=1024")
