"""Several ranks on the CPU, over gloo on loopback."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from blt.distributed import ranks
from blt.distributed.sharding import local
from blt.training.data_module import Batches
from blt.training.module import Module
from tests import commands
from tests.commands import ROOT, logged, read_json, start, training, wait
from tests.ports import free_port

# Three rows a step: two ranks get unequal shares, and one needs a filler.
TABLES = 0.71  # Their share of the weights. They are sharded over all ranks under any strategy.
OPTIONS = (
    *(
        "entropy.max_steps=3",
        "trainer.max_steps=6",
        "trainer.log_every=1",
        "trainer.valid_every=2",
        "optimizer=muon",
    ),
    *(
        "trainer.batch_bytes=384",
        "trainer.micro_batch_bytes=128",
        "trainer.valid_bytes=512",
        "patcher.threshold=5.2",
    ),
)


@pytest.fixture(scope="module")
def alone(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("alone")
    commands.train(
        corpus, *OPTIONS, f"run_dir={folder}/run", f"cache_dir={folder}", "trainer.micro_batch_bytes=9999"
    )
    return folder / "run"


def assert_same_results(run, expected):
    for stage in ("entropy_lm", "blt"):
        for column in ("loss", "valid_bpb", "train_bytes"):
            assert logged(Path(run, stage), column) == pytest.approx(
                logged(expected / stage, column), abs=1e-4
            )


def _watch(stop_step):
    """Signals rank 1 alone, and notes the size of this rank's share."""
    original = Module.training_step

    def training_step(self, *arguments):
        if self.lm.patcher:
            held = [*self.optimizer.names, *(value for _, value in self.optimizer.named_state())]
            Path(f"held-{ranks.rank()}").write_text(str(sum(local(each).numel() for each in held)))
            Path("whole").write_text(str(sum(each.numel() for each in held)))
            if self.global_step + 1 == stop_step and ranks.rank() == 1:
                os.kill(os.getpid(), signal.SIGTERM)
        return original(self, *arguments)

    Module.training_step = training_step


@pytest.mark.parametrize(
    ("strategy", "share", "other_ranks"),
    [
        pytest.param("ddp", TABLES / 2 + (1 - TABLES), 3, marks=pytest.mark.slow),
        ("fsdp", 0.5, 1),
        pytest.param("fsdp", 0.5, 3, marks=pytest.mark.slow),
    ],
)
def test_two_ranks_equal_one_and_resume_exactly_or_on_any_number(corpus, alone, strategy, share, other_ranks):
    arguments = training(corpus, *OPTIONS, f"trainer={strategy}")
    assert wait(start(arguments, 2, before=partial(_watch, 3))) == [143, 143]
    assert int(Path("held-1").read_text()) / int(Path("whole").read_text()) == pytest.approx(share, abs=0.01)
    subprocess.run(["cp", "-r", "run", "moved"], check=True)
    if other_ranks == 3:
        assert wait(start(arguments, 2)) == wait(start([*arguments, "run_dir=unbroken"], 2)) == [0, 0]
        assert_same_results("unbroken", alone)
        assert (
            Path("run/blt/model/model.safetensors").read_bytes()
            == Path("unbroken/blt/model/model.safetensors").read_bytes()
        )
    assert wait(start([*arguments, "run_dir=moved"], other_ranks)) == [0] * other_ranks
    assert_same_results("moved", alone)


@pytest.mark.slow
def test_slurm_nodes_replicate_their_shards_in_the_jobs_folder(corpus, alone):
    arguments = training(corpus, *OPTIONS, "trainer=fsdp", "trainer.replicate_nodes=true", "run_dir=null")
    assert wait(start(arguments, 4, per_node=2, slurm=True, before=partial(_watch, None))) == [0] * 4
    assert int(Path("held-3").read_text()) / int(Path("whole").read_text()) == pytest.approx(
        TABLES / 4 + (1 - TABLES) / 2, abs=0.01
    )
    assert_same_results("outputs/blt/slurm-77", alone)


@pytest.mark.slow
def test_two_torchrun_nodes_equal_one_process(corpus, alone):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    nodes = [
        subprocess.Popen(
            [*launcher, f"--node-rank={node}", ROOT / "train.py", *training(corpus, *OPTIONS)[1:]]
        )
        for node in (0, 1)
    ]
    assert [node.wait(120) for node in nodes] == [0, 0]
    assert_same_results("run", alone)


@pytest.mark.slow
def test_evaluation_is_the_same_on_any_number_of_ranks(corpus, alone):
    Path("task.jsonl").write_text(
        "".join(f'{{"query": "{n}", "choices": ["{n}", "a", "bb"], "gold": {n % 3}}}\n' for n in range(7))
    )
    arguments = [
        "eval",
        f"checkpoint={alone}",
        f"data.path={corpus}/1?.txt",
        "batch_bytes=3000",
        "device=cpu",
        "tasks=task.jsonl",
    ]
    commands.blt(*arguments, "output=one.json")
    assert wait(start([*arguments, "output=two.json"], 2)) == [0, 0]
    one, two = read_json("one.json"), read_json("two.json")
    assert (two["bpb"], two["bytes"], two["documents"]) == (pytest.approx(one["bpb"], abs=1e-6), 10_000, 10)
    assert two["tasks"] == one["tasks"]


def _die_while_saving():
    save = dcp.save

    def die_at_the_second(state, checkpoint_id, **options):
        save(state, checkpoint_id=checkpoint_id, **options)
        if list(checkpoint_id.parent.glob("step_*")):
            (checkpoint_id / "__0_0.distcp").write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)

    dcp.save = die_at_the_second


@pytest.mark.slow
def test_a_kill_during_a_save_leaves_the_checkpoint_before_it(corpus, alone, capsys):
    arguments = training(
        corpus, *OPTIONS, "stage=blt", f"entropy_model={alone}/entropy_lm", "trainer.checkpoint_every=2"
    )
    assert wait(start(arguments, before=_die_while_saving)) == [-signal.SIGKILL]
    commands.blt(*arguments)
    assert "after step 2" in capsys.readouterr().err
    assert Path("run/metrics.csv").read_text().count("\n3,") == 1
    assert logged("run", "loss") == pytest.approx(logged(alone / "blt", "loss"), abs=1e-4)


@pytest.mark.slow
def test_ctrl_c_reaches_the_ranks_that_the_command_started(corpus):
    options = (
        "stage=blt",
        "patcher=space",
        "trainer.devices=2",
        "trainer.max_steps=9999",
        "trainer.checkpoint_every=9999",
    )
    (parent,) = start(training(corpus, *options))
    while parent.is_alive() and not (Path("run/metrics.csv").exists() and logged("run", "loss")):
        time.sleep(0.1)
    os.kill(parent.pid, signal.SIGINT)
    assert wait([parent]) == [130]
    assert len(list(Path("run/checkpoints").glob("step_*"))) == 1


def _fail_in_the_loader():
    def fail(*_):
        raise OSError("Stale file handle")

    Batches.__getitem__ = fail
    multiprocessing.set_start_method("fork", force=True)


@pytest.mark.slow
def test_an_error_in_a_loader_worker_ends_the_process(corpus):
    arguments = training(corpus, "stage=blt", "patcher=space", "trainer.workers=1")
    assert wait(start(arguments, before=_fail_in_the_loader)) == [1]


def test_launched_ranks_agree_on_a_folder_and_on_their_number(corpus, capsys, monkeypatch):
    for name, value in {"RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}.items():
        monkeypatch.setenv(name, str(value))
    assert "name a run_dir" in commands.refusal(capsys, *training(corpus, "run_dir=null"), "-m")
    assert "2 ranks were started" in commands.refusal(capsys, *training(corpus, "trainer.devices=8"))


def _placed_in_turns():
    """As `srun --distribution=cyclic` does."""
    rank = int(os.environ["RANK"])
    os.environ.update(GROUP_RANK=str(rank % 2), LOCAL_RANK=str(rank // 2))
    sys.stderr = Path(f"errors-{rank}").open("w", buffering=1)  # noqa: SIM115


@pytest.mark.slow
def test_ranks_that_are_not_in_blocks_are_all_refused(corpus):
    assert wait(start(training(corpus), 4, per_node=2, before=_placed_in_turns)) == [1] * 4
    assert "--distribution=block" in Path("errors-0").read_text()


def _with_no_such_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    sys.stderr = Path(f"errors-{os.environ['RANK']}").open("w", buffering=1)  # noqa: SIM115


@pytest.mark.slow
def test_a_failure_of_gloo_names_its_variable(corpus):
    assert wait(start(training(corpus), 2, before=_with_no_such_interface)) == [1, 1]
    assert "Set GLOO_SOCKET_IFNAME" in Path("errors-0").read_text()


def _sharded_on_one_gpu(port):
    from blt.distributed.launch import Mesh, Topology

    device = torch.device("cuda", 0)
    torch.distributed.init_process_group(
        "cpu:gloo,cuda:nccl", f"tcp://127.0.0.1:{port}", rank=0, world_size=1, device_id=device
    )
    Topology.shards_tables = True
    Mesh.joined = lambda hardware, device: Mesh(Topology(hardware, 1, 1), device)


@pytest.mark.gpu
@pytest.mark.parametrize(("strategy", "sparse"), [("fsdp", False), ("ddp", True)])
def test_a_sharded_model_in_bf16_trains_and_resumes_as_a_plain_one_does(corpus, strategy, sparse):
    options = (
        "trainer.accelerator=cuda",
        "trainer.checkpoint_every=4",
        f"optimizer.sparse_hash_updates={sparse}",
    )
    arguments = training(corpus, *OPTIONS, *options, f"trainer.strategy={strategy}", "trainer.devices=1")
    commands.blt(*arguments, "run_dir=plain")
    for _ in range(2):
        assert wait(start(arguments, before=partial(_sharded_on_one_gpu, free_port()))) == [0]
        assert logged("run/blt", "loss") == pytest.approx(logged("plain/blt", "loss"), abs=0.03)
        commands.take_back("run/blt", 4)
