"""What is trained is what is saved and scored, and what cannot be right is refused."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from lightning.pytorch import Callback, Trainer

import blt
from blt.distributed import ranks
from blt.evaluation.harness import HarnessModel
from tests import commands, llamas, zoo
from tests.commands import edit_json, read_json, refusal, stages, take_back, train, training
from tests.data.reading import put

SPACE = ("stage=blt", "patcher=space")


def with_callback(corpus, callback, *keys):
    return blt.train(*training(corpus, *keys)[1:], callbacks=[callback])


class Reading(Callback):
    def __init__(self):
        self.rows = []

    def on_train_batch_start(self, trainer, module, batch, _):
        self.rows += [each.tolist() for each in batch.inputs.split(batch.rows.lengths)]


@pytest.mark.slow
def test_new_data_starts_at_its_first_row_and_a_source_that_stays_goes_on(corpus):
    put("new.txt", commands.TEXT[100_000:120_000])
    old, new, branch, again = Reading(), Reading(), Reading(), Reading()
    with_callback(corpus, old, *SPACE, "trainer.max_steps=6", "run_dir=long")
    with_callback("new.txt", new, *SPACE, "run_dir=new")
    train(corpus, *SPACE)
    sources = f"data.sources={{a:{{path:'{corpus}'}},b:{{path:new.txt}}}}"
    keys = (
        "continue_from=run",
        "data.path=null",
        sources,
        "trainer.max_steps=6",
        "trainer.checkpoint_every=5",
        "run_dir=on",
    )
    metrics = blt.train(*keys, callbacks=[branch]).metrics
    assert (branch.rows[::2], branch.rows[1::2]) == (old.rows[32:40], new.rows[:8])
    assert metrics["passes/b"] == pytest.approx(read_json("new/metrics.json")["passes"] / 4)
    take_back("on/blt", 5)
    blt.train(*keys, callbacks=[again])
    assert again.rows == branch.rows[8:]


def test_a_resume_refuses_other_validation_data(corpus, capsys):
    keys = (*SPACE, "data.valid_path=valid.txt", "trainer.checkpoint_every=2")
    put("valid.txt", zoo.PROSE)
    train(corpus, *keys)
    take_back("run", 2)
    put("valid.txt", zoo.PROSE.upper())
    record = Path("run/run.json").read_text()
    assert "changed validation data" in refusal(capsys, *training(corpus, *keys))
    assert Path("run/run.json").read_text() == record


def test_a_resume_gives_a_callback_back_what_it_put_into_the_checkpoint(corpus):
    class Counting(Callback):
        steps = 0

        def on_train_batch_end(self, *_):
            self.steps += 1

        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["mine"] = self.steps

        def on_load_checkpoint(self, trainer, module, checkpoint):
            self.steps = checkpoint["mine"]

    with_callback(corpus, Counting(), *SPACE, "trainer.checkpoint_every=3")
    take_back("run", 3)
    with_callback(corpus, resumed := Counting(), *SPACE, "trainer.checkpoint_every=3")
    assert resumed.steps == 4


@pytest.mark.slow
def test_lightnings_weight_averaging_resumes_to_the_same_model(corpus):
    from lightning.pytorch.callbacks import WeightAveraging

    keys = (*SPACE, "trainer.checkpoint_every=2")
    with_callback(corpus, WeightAveraging(), *keys)
    unbroken = commands.weights("run")
    take_back("run", 2)
    with_callback(corpus, WeightAveraging(), *keys)
    assert commands.weights("run") == unbroken


@pytest.mark.parametrize("is_named", [True, False])
def test_a_loaded_module_trains_on_with_its_objective_or_not_at_all(corpus, is_named):
    def fit(module):
        trainer = Trainer(
            accelerator="cpu", max_steps=1, limit_val_batches=0, logger=False, enable_progress_bar=False
        )
        trainer.fit(
            module, blt.lightning.DataModule(module.lm, f"data.path={corpus}", "trainer.batch_bytes=256")
        )
        return trainer

    lm = blt.build("model=blt_smoke", "patcher=space")
    own = {} if is_named else {"objective": blt.objective.Tempered(1.5)}
    fit(blt.lightning.Module(lm, "objective=tempered", "objective.temperature=1.5", **own)).save_checkpoint(
        "a.ckpt"
    )
    loaded = blt.lightning.Module.load_from_checkpoint("a.ckpt")
    if is_named:
        assert loaded.objective.temperature == 1.5
    else:
        with pytest.raises(blt.BLTError, match="trained with Tempered"):
            fit(loaded)
    data = bytearray(Path("a.ckpt").read_bytes())
    data[len(data) // 2 : len(data) // 2 + 200] = bytes(range(200))
    Path("a.ckpt").write_bytes(data)
    with pytest.raises(blt.BLTError, match=r"a\.ckpt is truncated or damaged"):
        blt.load("a.ckpt")


@pytest.mark.parametrize(
    "change",
    [
        lambda module: setattr(module.lm.patcher, "config", replace(module.lm.patcher.config, patch_size=8)),
        lambda module: setattr(module, "lm", replace(module.lm, patcher=zoo.patcher("space"))),
    ],
)
def test_a_callback_that_changes_the_patcher_is_refused_before_anything_is_saved(corpus, change):
    class Changing(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 2:
                change(module)

    with pytest.raises(blt.BLTError, match="changed the patcher at step 2"):
        with_callback(corpus, Changing(), "stage=blt", "patcher=strided", "trainer.valid_every=2")
    assert not Path("run/best").exists()


def test_a_latent_model_from_a_llama_keeps_its_low_rate_in_later_runs(corpus):
    llamas.saved("qwen2")
    train(corpus, *SPACE, "latent_from=llama", "optimizer.freeze=[latent]", "trainer.max_steps=1")
    shutil.copytree("run/model", "moved")

    def scale(*keys):
        return stages(*keys)[-1].optimizer.lr_scale["latent"]

    assert (scale("init_from=moved"), scale("init_from=run", "optimizer.lr_scale.latent=1")) == (0.1, 1)


@pytest.mark.parametrize(("chat", "prompt"), [("false", "Q1="), ("true", "\ufdd4user\nQ1=\ufdd4assistant\n")])
def test_a_local_task_is_asked_in_the_form_that_the_model_was_trained_on(chat, prompt, monkeypatch, capsys):
    put("pairs.jsonl", "\n".join(json.dumps({"q": f"Q{n}=", "a": "yes"}) for n in range(60)))
    train("pairs.jsonl", *SPACE, "data.prompt_column=q", "data.response_column=a", f"data.chat={chat}")
    shutil.copytree("run/model", "moved")
    for folder in ("en", "ru"):
        put(f"tasks/{folder}/quiz.jsonl", json.dumps({"query": "Q1=", "choices": ["yes", "no"], "gold": 0}))
    asked, answer = [], HarnessModel.loglikelihood
    monkeypatch.setattr(
        HarnessModel, "loglikelihood", lambda self, all: asked.append(all[0].args) or answer(self, all)
    )
    commands.blt("eval", "checkpoint=moved", "tasks=tasks", "output=result.json")
    commands.blt(
        "eval", "checkpoint=moved", "tasks=tasks", "target_delimiter=: ", "apply_chat_template=false"
    )
    assert asked == [(prompt, "yes"), ("Q1=", ": yes")]
    assert "an answer follows ': '" in capsys.readouterr().err
    assert read_json("result.json")["tasks"].keys() == {"en/quiz", "ru/quiz"}


def test_a_teacher_of_tokens_is_refused(corpus, capsys):
    llamas.saved("smollm2")
    keys = (
        "+objective._target_=examples.objective.Distillation",
        "objective.teacher=llama",
        "objective.weight=1",
    )
    assert "The teacher llama predicts tokens" in refusal(capsys, *training(corpus, *SPACE, *keys))


@pytest.mark.slow
def test_a_patch_size_that_nobody_asked_for_is_the_nearest_that_there_is(capsys):
    put("genome.fa", ">a\n" + "".join(random.Random(0).choices("ACGT", k=40_000)))
    keys = (
        "entropy.model=entropy_cnn",
        "entropy.max_steps=2",
        "calibration_tolerance=null",
        "trainer.max_steps=1",
    )
    assert "No threshold gives patcher.patch_size=4.5" in refusal(
        capsys, *training("genome.fa", *keys, "patcher.patch_size=4.5")
    )
    train("genome.fa", *keys)
    assert "so they have the nearest size" in capsys.readouterr().err


def test_lora_is_refused_on_random_weights(corpus, capsys):
    assert "Name a trained model with init_from" in refusal(
        capsys, *training(corpus, *SPACE, "optimizer=lora")
    )


def test_an_entropy_model_or_a_smoke_run_never_stands_in_for_the_real_thing(trained, capsys):
    shutil.copytree(trained / "entropy_lm", "outputs/half/entropy_lm")
    with pytest.raises(blt.BLTError, match=r"has not reached stage 2.*name outputs/half/entropy_lm"):
        blt.load("outputs/half")
    assert blt.build("experiment=smoke", "entropy_model=outputs/half", "patcher.threshold=3").patches("text")
    assert "no finished model" in refusal(capsys, "generate", "prompt=a")
    for name, time in (("real", 1), ("smoke", 2)):
        shutil.copytree(trained / "blt", f"outputs/{name}")
        edit_json(f"outputs/{name}/metrics.json", {"finished_at": time})
    edit_json("outputs/real/run.json", lambda old: old | {"config": old["config"] | {"smoke": False}})
    commands.blt("generate", "prompt=a", "max_new_bytes=1")
    assert "Using the newest model: outputs/real" in capsys.readouterr().err


def test_the_default_rate_suits_the_model_and_a_run_keeps_its_own(trained):
    def rates(*keys):
        return [each.optimizer.lr for each in stages(*keys)]

    assert [rates(f"model=blt_{size}")[-1] for size in ("tiny", "small", "base", "8b")] == [
        3e-3,
        3e-3,
        1.5e-3,
        3.8e-4,
    ]
    assert rates("entropy.model=entropy_100m", "model=blt_8b", "optimizer.lr=0.01") == [2e-3, 0.01]
    shutil.copytree(trained / "blt", "begun")
    assert rates("stage=blt", "model=blt_8b", "run_dir=begun") == [3e-3]


@pytest.mark.parametrize(("is_terminal", "wanted"), [(False, "true"), (True, "false"), (True, "true")])
def test_bars_are_drawn_only_on_a_terminal_and_only_if_wanted(corpus, monkeypatch, is_terminal, wanted):
    drawn, bar = [], ranks.tqdm
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    monkeypatch.setattr(
        ranks, "tqdm", lambda *given, **more: drawn.append(not more["disable"]) or bar(*given, **more)
    )
    train(corpus, *SPACE, f"trainer.progress_bar={wanted}", "trainer.max_steps=1")
    assert set(drawn) == {is_terminal and wanted == "true"}
