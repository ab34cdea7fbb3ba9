"""A run while it trains, after it has stopped, and as the start of another."""

import errno
import json
import math
import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import blt
from blt.distributed import launch
from blt.formats.load import open_model
from blt.training.callbacks import model_folders
from blt.training.run_folder import Run
from tests import commands, zoo
from tests.commands import (
    FIXTURES,
    logged,
    read_json,
    refusal,
    start,
    stop_at,
    train,
    training,
    wait,
    weights,
)

SPACE = ("stage=blt", "patcher=space")
REGULARISED = (
    *("model.encoder.dropout=0.1", "model.encoder.qk_norm=true", "model.encoder.zero_start=true"),
    *(
        "model.ngrams.dropout=0.5",
        "model.ngrams.zero_start=true",
        "optimizer=muon",
        "optimizer.average_steps=3",
    ),
)
EIGHT = (
    "trainer.max_steps=8",
    "trainer.checkpoint_every=2",
    "trainer.keep_checkpoints=9",
    "trainer.log_every=1",
)


@pytest.fixture(scope="module")
def options(trained):
    return (
        "stage=blt",
        f"entropy_model={trained}/entropy_lm",
        f"cache_dir={trained.parent}/cache",
        *REGULARISED,
        *EIGHT,
    )


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, corpus, options):
    train(corpus, *options, f"run_dir={(folder := tmp_path_factory.mktemp('unbroken'))}")
    return folder


@pytest.fixture
def stopped(unbroken):
    """That run, as a kill after step 6 would have left it."""
    shutil.copytree(
        unbroken, "run", ignore=shutil.ignore_patterns("model", "best", "metrics.json", "*08.ckpt")
    )
    return Path("run")


def same_model(one, other):
    return blt.load(one).log_probs(zoo.PROSE).equal(blt.load(other).log_probs(zoo.PROSE))


def test_a_checkpoint_is_a_model_for_every_command(corpus, unbroken, stopped, capsys):
    assert same_model(unbroken / "checkpoints/step_8.ckpt", unbroken)
    assert same_model("run", unbroken / "checkpoints/step_00000006.ckpt")
    assert not same_model("run", unbroken)
    commands.blt("eval", "checkpoint=run", "max_bytes=999", "output=eval.json")
    assert list(read_json("eval.json")["sets"]) == [f"{corpus.name} (held out)"]
    assert read_json("eval.json")["step"] == 6
    commands.blt("generate", "checkpoint=run/checkpoints/step_2.ckpt", "prompt=a", "max_new_bytes=3")
    commands.blt("patch", "checkpoint=run", "text=some text")
    assert blt.build("init_from=run").model.decoder.head.weight.equal(
        blt.load("run").model.decoder.head.weight
    )
    assert "step_00000002.ckpt, step_00000004" in refusal(
        capsys, "eval", "checkpoint=run/checkpoints/step_3.ckpt"
    )


def test_a_checkpoint_exports_and_the_first_releases_open(trained):
    commands.blt("export", f"checkpoint={trained}/checkpoints/step_20.ckpt", "output=exported")
    torch.testing.assert_close(
        blt.load("exported").log_probs("text"), blt.load(trained).log_probs("text"), atol=1e-2, rtol=0
    )
    old = FIXTURES / "format-1/stopped/run"
    dcp_to_torch_save(old / "blt/checkpoints/step_00000007.ckpt", "by_torch.pt")
    by_torch, ours = torch.load("by_torch.pt"), blt.load(old).model.state_dict(prefix="model.")
    assert all(value.equal(by_torch[name]) for name, value in ours.items())


def test_opening_a_checkpoint_runs_no_code(stopped):
    class Planted:
        def __reduce__(self):
            return Path("ran").touch, ()

    checkpoint = stopped / "checkpoints/step_00000006.ckpt"
    (checkpoint / ".metadata").write_bytes(pickle.dumps(Planted()))
    (checkpoint / "progress.json").write_text(
        json.dumps(read_json(checkpoint / "progress.json") | {"checksums": {}})
    )
    with pytest.raises(blt.BLTError, match="damaged"):
        blt.load(checkpoint)
    assert not Path("ran").exists()


def test_a_model_that_is_deleted_or_replaced_while_it_is_read_comes_whole(stopped, unbroken):
    expected, opened = blt.load("run").model.state_dict(), open_model("run")
    shutil.rmtree("run/checkpoints")
    torch.testing.assert_close(opened.load_model(torch.device("cpu")).state_dict(), expected, atol=0, rtol=0)

    shutil.copytree(unbroken / "model", "best")
    items = open_model("best").weights.items(torch.device("cpu"), torch.float32)
    read = dict([next(items)])
    save_file({name: value + 1 for name, value in load_file("best/model.safetensors").items()}, "new")
    Path("new").replace("best/model.safetensors")
    torch.testing.assert_close(read | dict(items), blt.load("best").model.state_dict(), atol=0, rtol=0)


@pytest.mark.slow
def test_evaluating_beside_a_run_that_saves_and_prunes_never_fails_or_reads_half(corpus):
    each_step = (
        *SPACE,
        "trainer.max_steps=40",
        "trainer.checkpoint_every=1",
        "trainer.valid_every=1",
        "trainer.valid_bytes=256",
    )
    train(corpus, *each_step, "trainer.keep_checkpoints=999", "run_dir=all")

    def fingerprint(name):
        return sum(weight.double().sum().item() for weight in blt.load(name).model.parameters())

    whole, seen = {fingerprint(each) for each in Path("all/checkpoints").iterdir()}, []
    (job,) = start(training(corpus, *each_step, "trainer.keep_checkpoints=1"))
    while job.is_alive() and not list(Path("run/checkpoints").glob("step_*")):
        time.sleep(0.05)
    while job.is_alive():
        seen += [fingerprint("run"), fingerprint("run/best")]
        if len(seen) % 20 == 0:
            commands.blt("eval", "checkpoint=run", "max_bytes=256")
    assert wait([job]) == [0]
    assert set(seen) <= whole
    assert len(set(seen)) > 5


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_on_three_ranks_checkpoints_best_and_samples_are_the_final_model(corpus, strategy):
    arguments = training(corpus, *SPACE, *REGULARISED, *EIGHT, f"trainer={strategy}", "watch.prompts=def")
    assert wait(start(arguments, 3, before=partial(stop_at, 3))) == [143] * 3
    assert wait(start(arguments, 3)) == wait(start([*arguments, "run_dir=unbroken"], 3)) == [0] * 3
    assert weights("run") == weights("unbroken")
    assert same_model("run/checkpoints/step_8.ckpt", "run")
    assert same_model("run/best", "run")
    sample = "def" + blt.load("run").generate("def", 200, temperature=0.8, seed=0)
    assert Path("run/samples/step_00000008_0.txt").read_bytes() == sample.encode()


def test_continuing_a_middle_checkpoint_ends_as_the_unbroken_run(corpus, unbroken, options):
    middle = f"continue_from={unbroken}/checkpoints/step_4.ckpt"
    train(corpus, *options, middle)
    assert weights("run") == weights(unbroken)
    assert logged("run", "loss") == logged(unbroken, "loss")
    # What is not given is inherited.
    run = blt.train(middle, "run_dir=bare", "trainer.accelerator=cpu")
    assert weights(run.folder) == weights(unbroken)
    assert run.metrics["total_flops"] == read_json(unbroken / "metrics.json")["total_flops"]


@pytest.mark.slow
def test_a_finished_run_trains_on_from_its_place_in_the_data(corpus, monkeypatch, capsys):
    flat = (*SPACE, "optimizer.final_lr_fraction=1", "optimizer.warmup_steps=0")
    train(corpus, *flat, "trainer.max_steps=6", "run_dir=long")
    train(corpus, *flat, "trainer.max_steps=3", "run_dir=short")
    longer = ("train", "continue_from=short", "run_dir=run", "stage=blt", "trainer.accelerator=cpu")
    assert "is at step 3" in refusal(capsys, *longer)
    assert "seed (was 0, now 1)" in refusal(capsys, *longer, "trainer.max_steps=6", "seed=1")
    assert "use init_from" in refusal(capsys, "train", "continue_from=short/best")
    stop_at(5, monkeypatch)
    with pytest.raises(SystemExit, match="143"):
        commands.blt(*longer, "trainer.max_steps=6")
    shutil.rmtree("short")
    commands.blt(*longer, "trainer.max_steps=6")
    assert weights("run") == weights("long")
    assert {"step": 3, "key": "trainer.max_steps", "was": 3, "now": 6} in read_json("run/run.json")["changes"]


@pytest.mark.slow
def test_over_fitting_is_named_and_the_best_model_is_kept(capsys):
    Path("a.txt").write_bytes(commands.TEXT[:1023])
    Path("b.txt").write_bytes(commands.TEXT[50_000:51_000])
    train(
        "a.txt",
        *SPACE,
        "data.valid_path=b.txt",
        "trainer.max_passes=30",
        "trainer.valid_every=5",
        "optimizer.lr=0.02",
    )
    printed, scores = capsys.readouterr().err, logged("run", "valid_bpb")
    assert "30 steps of 1,024 bytes, into run: 30 epochs of the data" in printed
    best = min(scores, key=scores.get)
    assert best < 30
    assert f"The best was {scores[best]:.3f} at step {best}, and that model is in run/best" in printed
    commands.blt("eval", "checkpoint=run/best", "output=eval.json")
    assert read_json("eval.json")["bpb"] == pytest.approx(scores[best], abs=0.01)
    assert "30 steps already" in refusal(capsys, "train", "continue_from=run", "run_dir=more")
    assert (
        blt.load(blt.train("continue_from=run", "run_dir=more", "trainer.max_passes=31").folder / "best").step
        == best
    )


def test_averaged_weights_are_the_mean_of_the_steps(corpus):
    seen = []

    class Note(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            seen.append(module.model.decoder.head.weight.detach().clone())

    lm = blt.train(
        *training(corpus, *SPACE, "optimizer.average_steps=3", "trainer.valid_every=1")[1:],
        callbacks=[Note()],
    ).load()
    torch.testing.assert_close(
        lm.model.decoder.head.weight, torch.stack(seen[:3]).mean(0).lerp(seen[3], 1 / 3)
    )


def test_dropout_acts_in_training_only_and_zero_starts_are_zero():
    keys = ("model=blt_smoke", "patcher=space")
    model = blt.build(*keys, *REGULARISED).model
    for name, weight in model.named_parameters():
        assert weight.any() != (
            "hash_tables" in name or ("layers" in name and name.endswith(("out.weight", "down.weight")))
        )
    for key in ("model.latent.dropout=0.5", "model.ngrams.dropout=0.5"):
        lm = blt.build(*keys, key)
        assert lm.loss(zoo.PROSE) != lm.loss(zoo.PROSE)
        assert lm.log_probs(zoo.PROSE).equal(blt.build(*keys).log_probs(zoo.PROSE))
        assert lm.model.training


@pytest.mark.slow
def test_samples_and_task_scores_reach_every_logger_and_change_no_weight(corpus, monkeypatch):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    Path("quiz.jsonl").write_text('{"query": "a", "choices": ["self", "#~"], "gold": 0}\n')
    watch = (
        *SPACE,
        *REGULARISED,
        "watch.prompts=[def,'*a*']",
        "watch.tasks=quiz.jsonl",
        "watch.every=3",
        "watch.new_bytes=9",
    )
    train(corpus, *watch, "logger=tensorboard")
    train(corpus, *watch, "logger=wandb", "run_dir=other")
    wandb.teardown()
    train(corpus, *SPACE, *REGULARISED, "run_dir=unwatched")
    assert weights("run") == weights("unwatched")
    assert list(logged("run", "task/quiz/acc")) == [3, 4]
    assert Path("run/samples/step_00000004_0.txt").read_bytes().decode() == "def" + blt.load("run").generate(
        "def", 9, temperature=0.8, seed=0
    )
    assert len(list(Path("run/samples").glob("*.png"))) == 4
    events = EventAccumulator("run/tensorboard").Reload()
    assert [each.step for each in (*events.Images("patches/1"), *events.Scalars("task/quiz/acc"))] == [
        3,
        4,
        3,
        4,
    ]
    assert events.Tensors("sample/1/text_summary")[0].tensor_proto.string_val[0].startswith(b"    *a*")
    (file,) = Path("other/wandb").glob("offline-*/*.wandb")
    assert all(key in file.read_bytes() for key in (b"task/quiz/acc", b"sample/0", b"patches/1"))


def test_each_source_of_a_mixture_is_measured_and_a_far_patch_size_is_named(capsys):
    Path("en.txt").write_text("considerable international misunderstandings " * 200)
    Path("ru.txt").write_text("это русский текст " * 300)
    sources = "data.sources={en:{path:en.txt},ru:{path:ru.txt}}"
    train("null", *SPACE, sources, "data.score_copies=true")
    assert "patches of en average 13." in capsys.readouterr().err
    metrics = read_json("run/metrics.json")
    assert metrics["valid_bpc/en"] == metrics["valid_bpb/en"]
    assert metrics["valid_bpc/ru"] / metrics["valid_bpb/ru"] == pytest.approx(33 / 18, rel=0.01)
    assert logged("run", "valid_patch_size/en")[4] == pytest.approx(15, rel=0.05)
    commands.blt("eval", "checkpoint=run", "output=eval.json")
    assert read_json("eval.json")["sets"]["ru (held out)"]["bpc"] == pytest.approx(
        metrics["valid_bpc/ru"], abs=1e-4
    )
    commands.blt("patch", "checkpoint=run", sources, "output=view.json")
    shown = read_json("view.json")["sources"]
    assert shown["en"]["patch_size"]["model"] == pytest.approx(15, rel=0.05)
    assert shown["ru"]["bpc"] / shown["ru"]["bpb"] == pytest.approx(33 / 18, rel=0.01)


@pytest.mark.parametrize("moment", ["last step", "final validation", "model", "metrics"])
@pytest.mark.slow
def test_a_signal_at_the_very_end_of_stage_one_stops_the_job_resumably(corpus, moment):

    short = ("entropy.max_steps=2", "trainer.max_steps=1", "patcher.threshold=5", "entropies=live")
    with pytest.MonkeyPatch.context() as patch:
        if moment == "last step":
            stop_at(2, patch)
        else:
            owner, name = {
                "final validation": (model_folders, "score"),
                "model": (model_folders, "write_model_together"),
                "metrics": (Run, "finish"),
            }[moment]
            original = getattr(owner, name)
            patch.setattr(
                owner, name, lambda *given: os.kill(os.getpid(), signal.SIGTERM) or original(*given)
            )
        with pytest.raises(SystemExit, match="143"):
            train(corpus, *short)
    assert not Path("run/blt").exists()
    train(corpus, *short)
    assert read_json("run/entropy_lm/metrics.json")["steps"] == 2
    assert list(logged("run/entropy_lm", "final_valid_bpb")) == [2]


def test_no_loggers_failure_stops_a_run(corpus, caplog):
    class Disconnected(CSVLogger):
        def log_metrics(self, *_, **__):
            raise ConnectionResetError("Connection lost")

        finalize = log_metrics

    assert blt.train(*training(corpus, *SPACE)[1:], loggers=[Disconnected("logs")]).metrics["steps"] == 4
    assert caplog.text.count("Disconnected failed, and training goes on: Connection lost") == 1


@pytest.mark.slow
def test_a_signal_to_the_trainer_and_wandbs_service_still_saves(corpus):
    import psutil

    arguments = training(
        corpus, *SPACE, "logger=wandb", "trainer.max_steps=9999", "trainer.checkpoint_every=9999"
    )
    folders = dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), str(Path.cwd()))
    job = subprocess.Popen(
        [sys.executable, commands.ROOT / "train.py", *arguments[1:]], env=os.environ | folders
    )
    while job.poll() is None and not (Path("run/metrics.csv").exists() and logged("run", "loss")):
        time.sleep(0.1)
    children = psutil.Process(job.pid).children(recursive=True)
    assert children
    for each in (*children, job):
        with suppress(psutil.NoSuchProcess):  # A child may end by itself, or with the one before it.
            each.terminate()
    assert job.wait(120) == 143
    assert len(list(Path("run/checkpoints").glob("step_*"))) == 1


def test_a_changed_setting_is_recorded_with_its_step_and_a_refusal_writes_nothing(
    corpus, stopped, options, capsys
):
    def files():
        return {
            file: file.read_bytes() for file in stopped.rglob("*") if file.is_file() and file.name != ".lock"
        }

    before = files()
    assert "beyond the 5" in refusal(
        capsys, *training(corpus, *options, "optimizer.lr=0.5", "trainer.max_steps=5")
    )
    assert files() == before
    train(corpus, *options, "optimizer.lr=0.001")
    assert "After step 6, optimizer.lr is 0.001; it was 0.003." in capsys.readouterr().err
    assert read_json("run/run.json")["changes"] == [
        {"step": 6, "key": "optimizer.lr", "was": 0.003, "now": 0.001}
    ]
    assert Path("run/config.yaml").read_text().startswith("# After step 6: optimizer.lr was 0.003")


def test_both_stages_resume_after_the_data_has_moved(corpus, trained):
    shutil.copytree(trained, "run", ignore=shutil.ignore_patterns("*20.ckpt"))
    Path("run/blt/metrics.json").unlink()
    train(shutil.copytree(corpus, "moved"), "trainer.max_steps=20")
    assert weights("run/blt") == weights(trained / "blt")


@pytest.mark.parametrize("file", ["__0_0.distcp", ".metadata", "progress.json"])
@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_one_before(corpus, stopped, unbroken, options, file, capsys):
    with (path := stopped / "checkpoints/step_00000006.ckpt" / file).open("rb+") as damaged:
        damaged.seek(path.stat().st_size // 2)
        damaged.write(bytes(min(16384, path.stat().st_size // 4)))
    with (stopped / "metrics.csv").open("ab") as log:
        log.write(bytes(200_000))
    assert same_model("run", unbroken / "checkpoints/step_4.ckpt")
    assert (
        read_json(blt.train("continue_from=run", "run_dir=branch").folder / "run.json")["continued_at"] == 4
    )
    train(corpus, *options)
    assert "goes back to step_00000004.ckpt" in capsys.readouterr().err
    assert weights("run") == weights(unbroken)
    assert logged("run", "loss") == logged(unbroken, "loss")


def test_a_damaged_patcher_is_noticed(stopped):
    file = stopped / "patcher/model.safetensors"
    file.write_bytes(file.read_bytes()[:-999] + bytes(999))
    with pytest.raises(blt.BLTError, match=r"patcher/model.safetensors is truncated or damaged"):
        blt.load("run")


def test_a_disk_that_fills_within_torchs_writer_is_called_full(corpus, capsys, monkeypatch):
    class Full:
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

        def flush(self):
            pass

    monkeypatch.setattr(torch, "save", lambda value, *_, save=torch.save, **__: save(value, Full()))
    assert "the disk is full" in refusal(capsys, *training(corpus, *SPACE))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_one_bad_weight_is_a_clear_error(value, capsys):
    zoo.lm("space").save("good")
    shutil.copytree("good", "bad")
    tensors = load_file("good/model.safetensors")
    tensors["model.decoder.transformer.layers.0.qkv.weight"][0, 0] = value
    save_file(tensors, "bad/model.safetensors")
    Path("a.txt").write_text("some text")
    for arguments in (("eval", "data.path=a.txt"), ("generate", "prompt=a")):
        assert "damaged" in refusal(capsys, *arguments, "checkpoint=bad")


def test_every_job_of_an_evaluation_sweep_keeps_its_result_and_names_are_escaped(capsys):
    zoo.lm("global").save("model")
    Path("a\x1b[2J.jsonl").write_text('"some text"\n""\n')
    commands.blt(
        "eval", "-m", "checkpoint=model", "data.path=a*.jsonl", "threshold=0.1,9", "output=r\x1b.json"
    )
    assert [read_json(f"r\x1b.{job}.json")["patch_size"] for job in (0, 1)] == [1, 9]
    assert "\x1b" not in "".join(capsys.readouterr())


@pytest.mark.slow
def test_optuna_outlives_a_diverged_trial_and_resumes(corpus):
    sweeper = ("hydra/sweeper=optuna", "hydra.sweeper.n_trials=4", "hydra.sweeper.n_jobs=1")
    arguments = [*training(corpus, "stage=entropy_lm", "optimizer.lr=choice(0.01,1e30)", *sweeper), "-m"]
    commands.blt(*arguments)
    finished = {file: file.read_text() for file in Path("run").glob("*/metrics.json")}
    assert 0 < len(finished) < len(list(Path("run").glob("*/run.json"))) == 4
    commands.blt(*arguments)
    assert finished == {file: file.read_text() for file in Path("run").glob("*/metrics.json")}
    assert "optimizer.lr: 0.01" in Path("run/optimization_results.yaml").read_text()


def test_a_gpu_that_does_not_work_and_a_system_without_sysconf_leave_the_cpu(corpus, monkeypatch, capsys):
    def fail():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.delattr(os, "sysconf")
    launch._cuda_problem.cache_clear()
    train(corpus, *SPACE, "trainer.accelerator=auto")
    assert "leaves the CPU: The NVIDIA driver" in capsys.readouterr().err
    assert "too old" in refusal(capsys, *training(corpus, *SPACE, "trainer.accelerator=cuda"))
    launch._cuda_problem.cache_clear()
