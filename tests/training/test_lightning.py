"""Callbacks, loggers and a stock Trainer."""

import os
import shutil
import threading
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint, TQDMProgressBar
from lightning.pytorch.loggers import CSVLogger

import blt
from tests import commands
from tests.commands import logged, read_json, stop_at, training, weights

SPACE = ("stage=blt", "patcher=space")


def train(corpus, *overrides, **additions):
    return blt.train(*training(corpus, *SPACE, *overrides)[1:], **additions)


@pytest.mark.slow
def test_early_stopping_ends_a_run_with_a_finished_model_also_across_a_resume(corpus, monkeypatch):
    options = ("trainer.max_steps=99", "trainer.valid_every=2")
    run = train(corpus, *options, "run_dir=unbroken", callbacks=[EarlyStopping("valid_bpb", 9, patience=2)])
    assert (run.folder, run.metrics["steps"]) == (Path("unbroken"), 6)
    assert list(logged("unbroken", "valid_bpb")) == [2, 4, 6]
    assert run.load().generate(b"a", 3, allow_eos=False)

    by_config = "+callbacks.stop={_target_:lightning.pytorch.callbacks.EarlyStopping,"
    by_config += "monitor:valid_bpb,min_delta:9,patience:2}"
    stop_at(4, monkeypatch)
    with pytest.raises(SystemExit):
        train(corpus, *options, by_config)
    train(corpus, *options, by_config)
    Path("run/metrics.json").unlink()  # As after a kill in the last moment.
    assert train(corpus, *options, by_config).metrics["steps"] == 6
    assert weights("run") == weights("unbroken")


def test_stock_callbacks_and_loggers_work_and_nothing_warns(corpus):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    callbacks = [LearningRateMonitor("step"), ModelCheckpoint("best", monitor="valid_bpb"), TQDMProgressBar()]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        train(
            corpus,
            "trainer.log_every=2",
            "logger=tensorboard",
            callbacks=callbacks,
            loggers=[CSVLogger("mine", "")],
        )
    assert logged("mine/version_0", "bpb") == logged("run", "bpb")
    assert blt.load(next(Path("best").glob("*.ckpt"))).log_probs("a").equal(blt.load("run").log_probs("a"))
    events = EventAccumulator("run/tensorboard").Reload()
    assert {each.step: each.value for each in events.Scalars("bpb")} == pytest.approx(logged("run", "bpb"))
    assert [each.step for each in events.Scalars("valid_bpb")] == [4]
    steps = [line.partition(",")[0] for line in Path("run/metrics.csv").read_text().splitlines()[1:]]
    assert steps == sorted(set(steps))


def test_lightnings_own_warnings_are_shown(corpus):
    with pytest.warns(RuntimeWarning, match="Early stopping conditioned"):
        train(corpus, callbacks=[EarlyStopping("no_such_metric", strict=False, verbose=True)])


@pytest.mark.slow
def test_a_callback_from_python_reaches_every_rank(corpus):
    class Touch(Callback):
        def on_train_end(self, trainer, module):
            Path(f"rank-{trainer.global_rank}").touch()

    run = train(
        corpus,
        "trainer.devices=2",
        "trainer.valid_every=1",
        callbacks=[Touch(), EarlyStopping("valid_bpb", 9, 1)],
    )
    assert run.metrics["steps"] == 2
    assert {file.name for file in Path().glob("rank-*")} == {"rank-0", "rank-1"}


def test_what_cannot_reach_the_ranks_is_refused_before_anything_trains(corpus):
    callback = Callback()
    callback.lock = threading.Lock()
    with pytest.raises(blt.BLTError, match="Callback cannot be sent"):
        train(corpus, "trainer.devices=2", callbacks=[callback])
    with pytest.raises(blt.BLTError, match="not an instance of Lightning's Callback"):
        train(corpus, callbacks=[Callback])
    assert not Path("run").exists()


def fit(corpus, resume=None, callbacks=(), **options):
    lm = blt.build("model=blt_smoke", "patcher=space")
    data = blt.lightning.DataModule(
        lm, f"data.path={corpus}", "trainer.batch_bytes=1024", "trainer.valid_bytes=512"
    )
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    trainer = Trainer(callbacks=list(callbacks), enable_checkpointing=bool(callbacks), **quiet, **options)
    trainer.fit(blt.lightning.Module(lm, "optimizer=muon"), data, ckpt_path=resume)
    return lm, trainer


def test_a_stock_trainer_trains_as_the_command_does(corpus):
    lm, trainer = fit(corpus, max_steps=4)
    run = train(corpus, "optimizer=muon", "trainer.log_every=50")
    torch.testing.assert_close(lm.model.state_dict(), run.load().model.state_dict(), atol=0, rtol=0)
    assert trainer.callback_metrics["bpb"] == logged("run", "bpb")[4]
    assert trainer.callback_metrics["train_flops"] == read_json("run/metrics.json")["train_flops"]


@pytest.mark.parametrize("length", [{"max_steps": 7}, {"max_epochs": 2, "accumulate_grad_batches": 2}])
@pytest.mark.slow
def test_a_stock_trainers_checkpoints_resume_exactly_and_load(length):
    Path("text").write_bytes(commands.TEXT[:4200])  # Four steps an epoch.
    lm, trainer = fit(
        "text", callbacks=[ModelCheckpoint("saved", "{step}", every_n_train_steps=1, save_top_k=-1)], **length
    )
    for step in (2, 4, 5):
        resumed, again = fit("text", f"saved/step={step}.ckpt", **length)
        torch.testing.assert_close(resumed.model.state_dict(), lm.model.state_dict(), atol=0, rtol=0)
        assert again.callback_metrics["train_bytes"] == trainer.callback_metrics["train_bytes"]
    module = blt.lightning.Module.load_from_checkpoint(f"saved/step={trainer.global_step}.ckpt")
    assert module.optimizer.config.name == "muon"
    assert module.lm.log_probs("some text").equal(lm.log_probs("some text"))


def _fit_on_two_ranks(corpus):
    os.environ["TORCHELASTIC_RUN_ID"] = "test"
    lm, trainer = fit(corpus, max_steps=4, devices=2, strategy="ddp")
    if trainer.is_global_zero:
        lm.save("two")
    raise SystemExit


@pytest.mark.slow
def test_a_stock_trainer_on_two_ranks_equals_one(corpus):
    ranks = commands.start([], 2, before=partial(_fit_on_two_ranks, corpus))
    assert commands.wait(ranks) == [0, 0]
    expected = fit(corpus, max_steps=4)[0].log_probs("some text")
    torch.testing.assert_close(blt.load("two").log_probs("some text"), expected, atol=1e-3, rtol=0)


def test_a_key_that_a_class_would_ignore_is_refused():
    with pytest.raises(blt.BLTError, match=r"does not take trainer\.max_steps"):
        blt.lightning.Module(blt.build("model=blt_smoke", "patcher=space"), "trainer.max_steps=3")


def test_build_fits_the_patcher_that_training_would(corpus, trained):
    keys = ("experiment=smoke", f"data.path={corpus}")
    built, expected = blt.build(*keys, f"entropy_model={trained}/entropy_lm"), blt.load(trained)
    assert built.patcher.config.threshold == pytest.approx(expected.patcher.config.threshold, abs=0.01)
    with pytest.raises(blt.BLTError, match=r"trained entropy model(?s:.*)patcher=space"):
        blt.build(*keys)
    shutil.copytree(trained / "entropy_lm", "outputs/first")
    assert blt.build(*keys).patcher.config == built.patcher.config
    assert blt.build(f"init_from={trained}").log_probs("text").equal(expected.log_probs("text"))
