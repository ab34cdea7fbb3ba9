import errno
import json
import math
import os
import random
import re
import shutil
import signal
import threading
import wave
from collections import Counter
from pathlib import Path

import pytest
import torch
from filelock import FileLock

import blt
from blt.documents import Document
from blt.evaluation.bits_per_byte import score
from blt.patching.entropy_model import EntropyPass
from blt.training.module import Module
from tests import commands
from tests.commands import FIXTURES, logged, read_json, refusal, train, training, weights

SPACE = ("stage=blt", "patcher=space")
ENOUGH_TO_LEARN = (
    *("optimizer.lr=0.01", "optimizer.warmup_steps=5"),
    *("trainer.max_steps=70", "trainer.valid_every=70", "trainer.checkpoint_every=70"),
)
UNSEEN = commands.TEXT[100_000:104_000]  # What follows the corpus.
# The entropy of its bytes, about 4 bits, which no model can beat unless it uses what came before each.
BEST_WITHOUT_CONTEXT = sum(n * math.log2(len(UNSEEN) / n) for n in Counter(UNSEEN).values()) / len(UNSEEN)


def at_step(monkeypatch, steps, action):
    original = Module.training_step

    def training_step(self, *arguments):
        if self.global_step + 1 in steps:
            action(self)
        return original(self, *arguments)

    monkeypatch.setattr(Module, "training_step", training_step)


def terminate(_):
    os.kill(os.getpid(), signal.SIGTERM)


def test_a_finished_run_holds_what_the_interface_promises(trained):
    first, second = (read_json(trained / stage / "metrics.json") for stage in ("entropy_lm", "blt"))
    assert {"model", "checkpoints", "config.yaml", "metrics.csv"} <= {
        path.name for path in (trained / "blt").iterdir()
    }
    assert second["steps"] == 20
    assert second["train_bytes"] == pytest.approx(20 * 1024, abs=128)
    assert second["patch_size"] == pytest.approx(4.5, rel=0.1)
    assert second["total_flops"] > second["train_flops"] + first["total_flops"] > second["train_flops"] > 0
    assert max(first["valid_bpb"], second["valid_bpb"]) < 6
    for column in ("bpb", "patch_size", "bytes_per_second", "train_flops", "utilisation", "lr", "passes"):
        assert list(logged(trained / "blt", column)) == [5, 10, 15, 20]
    assert list(logged(trained / "blt", "valid_bpb")) == [10, 20]


@pytest.mark.slow
def test_stage_two_finds_stage_one_but_never_a_smoke_run_or_other_data(corpus, capsys):
    assert "stage=entropy_lm" in refusal(capsys, *training(corpus, "stage=blt"))
    for name in ("old", "new"):
        train(corpus, "stage=entropy_lm", f"run_dir=outputs/{name}", "model.width=16")
    train(corpus, "stage=blt")
    assert read_json("run/run.json")["config"]["entropy_model"].endswith("outputs/new/model")
    assert blt.load("run").patcher.source.config.width == 16
    for change in ("smoke=false", f"data.path={corpus}/1*"):
        assert "No finished entropy model" in refusal(
            capsys, *training(corpus, "stage=blt", "run_dir=other", change)
        )


def test_another_rule_or_patch_size_runs_no_model_over_the_training_data(corpus, trained, monkeypatch):
    common = (f"entropy_model={trained}/entropy_lm", "stage=blt")
    commands.blt("prepare", *training(corpus, *common)[1:])
    assert not Path("run").exists()
    monkeypatch.setattr(EntropyPass, "__call__", lambda *_: pytest.fail("ran the entropy model"))
    at_step(monkeypatch, [3], terminate)
    with pytest.raises(SystemExit, match="143"):
        train(corpus, *common, "patcher=monotonic", "patcher.patch_size=6")
    assert logged("run", "patch_size")[3] == pytest.approx(6, rel=0.1)


@pytest.mark.parametrize(
    "options",
    [
        ["patcher=combined", "patcher.reset_at_newline=true"],
        ["patcher=accumulated", "patcher.max_length=8", "entropies=live"],
        ["entropy.model=entropy_cnn", "patcher=monotonic", "patcher.threshold=0.1"],
        ["patcher=strided", "optimizer=muon", "trainer.workers=1"],
        ["model=blt_lean", "model.ngrams.rows=1001", "model.context=128", "optimizer=muon_tables"],
        ["patcher=byte", "model.ngrams.sizes=[]", "trainer.activation_checkpointing=true"],
        ["patcher=subword", "patcher.vocab_size=400", "optimizer.sparse_hash_updates=true"],
        ["patcher=custom", "patcher._target_=tests.zoo.EveryThirdVowel", "+patcher.every=2"],
        [f"entropy_model={FIXTURES}/released-format/meta/entropy_model"],
        ["patcher=space", "trainer.precision=bf16", "trainer.batch_bytes=256"],
        ["stage=baseline", "model=byte_tiny"],
        ["stage=baseline", "model=token_tiny", "model.vocab_size=400"],
        ["stage=baseline", "model=megabyte_tiny"],
        ["model=spacebyte_tiny"],
        ["model=hnet_micro", "patcher=entropy", "trainer.activation_checkpointing=true"],
        [
            "model=hnet2_micro",
            "model.encoder.mixer=mamba2",
            "trainer.precision=bf16",
            "trainer.batch_bytes=512",
        ],
    ],
    ids=" ".join,
)
@pytest.mark.slow
def test_each_override_trains_saves_loads_scores_and_generates(corpus, options):
    train(corpus, "entropy.max_steps=8", *ENOUGH_TO_LEARN, *options)
    lm = blt.load("run", trust_code=True)
    assert score(lm, [Document(UNSEEN)]).bpb < BEST_WITHOUT_CONTEXT
    assert len(lm.generate(b"def", 20, allow_eos=False)) == 20


@pytest.mark.slow
def test_an_hnet_learns_through_adapters_with_its_encoder_frozen(corpus):
    train(corpus, "model=hnet_micro", "run_dir=base", "trainer.max_steps=2")
    train(corpus, "init_from=base", *ENOUGH_TO_LEARN, "optimizer.freeze=[encoder]", "optimizer.lora_rank=2")
    before, after = (score(blt.load(each), [Document(UNSEEN)]).bpb for each in ("base", "run"))
    assert after < BEST_WITHOUT_CONTEXT < before
    assert len(blt.load("run").generate(b"def", 20, allow_eos=False)) == 20


def test_a_patcher_that_looks_ahead_never_trains(corpus, capsys):
    assert "looks ahead" in refusal(
        capsys, *training(corpus, "patcher=custom", "patcher._target_=tests.zoo.BeforeSpaces")
    )


@pytest.mark.slow
def test_random_bytes_stay_at_eight_bits():
    Path("noise.bin").write_bytes(random.Random(0).randbytes(200_000))
    train(
        "noise.bin",
        "data.format=raw",
        "entropy.max_steps=5",
        "trainer.max_steps=80",
        "trainer.checkpoint_every=80",
    )
    assert 7.98 < read_json("run/blt/metrics.json")["valid_bpb"] < 8.15
    assert min(logged("run/blt", "bpb").values()) > 7.98


def test_training_and_validation_give_one_batch_the_same_loss():
    Path("d.jsonl").write_text(
        "\n".join(json.dumps(commands.TEXT[n * 63 :][:63].decode()) for n in range(16))
    )
    Path("v.txt").write_text("valid")
    train("d.jsonl", *SPACE, "data.valid_path=v.txt", "trainer.max_steps=1", "optimizer.lr=1e-30")
    commands.blt("eval", "checkpoint=run", "data.path=d.jsonl", "output=eval.json")
    assert logged("run", "bpb")[1] == pytest.approx(read_json("eval.json")["bpb"], abs=1e-5)


@pytest.mark.parametrize(
    "options", [[], ["optimizer=muon", "optimizer.sparse_hash_updates=true", "trainer.micro_batch_bytes=384"]]
)
@pytest.mark.slow
def test_stopping_and_resuming_twice_gives_the_weights_and_logs_of_an_unbroken_run(
    corpus, trained, options, monkeypatch
):
    entropy_model = shutil.copytree(trained / "entropy_lm", "stage_one")
    options = [
        "stage=blt",
        f"entropy_model={entropy_model}",
        "trainer.max_steps=7",
        "trainer.log_every=1",
        *options,
    ]
    train(corpus, *options, "run_dir=unbroken")
    at_step(monkeypatch, [2, 5], terminate)
    for step in (2, 5):
        with pytest.raises(SystemExit, match="143"):
            train(corpus, *options)
        assert Path(f"run/checkpoints/step_{step:08}.ckpt").is_dir()
    shutil.rmtree(entropy_model)
    train(corpus, *options, "entropy_model=null")
    assert weights("run") == weights("unbroken")
    assert logged("run", "loss") == logged("unbroken", "loss")
    assert read_json("run/metrics.json")["train_flops"] == read_json("unbroken/metrics.json")["train_flops"]
    assert len(list(Path("run/checkpoints").iterdir())) == 2


def test_the_folder_that_a_stopped_run_names_resumes_it(corpus, capsys, monkeypatch):
    at_step(monkeypatch, [2], terminate)
    with pytest.raises(SystemExit):
        train(corpus, "patcher=space")
    train(corpus, "patcher=space", re.search(r"add (run_dir=\S+)", capsys.readouterr().err)[1])
    assert "Resuming run/blt after step 2" in capsys.readouterr().err


@pytest.mark.slow
def test_a_resume_with_another_model_or_data_is_refused_by_key(corpus, capsys, monkeypatch):
    shutil.copytree(corpus, "data")
    at_step(monkeypatch, [2], terminate)
    with pytest.raises(SystemExit):
        train("data", *SPACE)
    for change in ("model.latent.layers=2", "seed=1", "data.documents=line"):
        assert change.partition("=")[0] + " (was" in refusal(capsys, *training("data", *SPACE, change))
    with FileLock("run/.lock"):
        assert "Another job" in refusal(capsys, *training("data", *SPACE))
    Path("data/new.txt").write_text("more data")
    assert "content" in refusal(capsys, *training("data", *SPACE))
    train(corpus, *SPACE)
    finished = weights("run")
    assert "has finished" in refusal(capsys, *training(corpus, *SPACE))
    assert weights("run") == finished


def full_disk(_):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    for thread in threading.enumerate():
        if thread.name == "checkpoint":  # The disk fills after the last step's save.
            thread.join()
    os.fsync = fail


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda training: training.model.decoder.head.weight.data.fill_(math.nan), "loss is NaN at step 3"),
        (full_disk, "No space"),
    ],
)
@pytest.mark.slow
def test_a_failure_names_its_cause_and_leaves_checkpoints_whole(corpus, capsys, action, message):
    options = (*SPACE, "trainer.checkpoint_every=2", "trainer.keep_checkpoints=1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fsync)
        at_step(patch, [3], action)
        assert message in refusal(capsys, *training(corpus, *options))
    train(corpus, *options)
    assert "after step 2" in capsys.readouterr().err
    train(corpus, *options, "run_dir=unbroken")
    assert weights("run") == weights("unbroken")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("data.path=nowhere", "No such file or folder: nowhere"),
        ("data.path=empty", "no files in empty"),
        ("data.path=", "path is empty"),
        ("trainer.max_step=3", "Did you mean trainer.max_steps?"),
        ("+trainer.steps=3", "trainer.steps: unknown key"),
        ("trainer.max_steps=many", "trainer.max_steps: Input should be a valid integer"),
        ("model=blt_huge", "blt_tiny"),
        ("model.latent.heads=7", "model.latent: heads (7) must divide width (64)"),
        ("entropy.model.heads=7", "entropy.model: heads (7)"),
        ("model.ngrams.rows=10000000000", "GB of memory"),
        ("patcher.patch_size=0.5", "patch_size must be at least 1"),
        ("patcher.patch_size=4,6", "-m"),
        ("entropy_model=nowhere", "No such model"),
        ("trainer.attention=flash", "Flash attention needs"),
        ("just-a-word", "key=value"),
    ],
)
def test_a_mistake_is_refused_in_two_lines_before_any_training(corpus, capsys, change, message):
    Path("empty").mkdir()
    assert message in refusal(capsys, *training(corpus, change))
    assert not Path("run").exists()


def test_a_budget_in_flops_sets_the_steps_and_counts_stage_one(corpus, trained):
    train(corpus, "stage=blt", f"entropy_model={trained}/entropy_lm", "trainer.max_flops=1.5e10")
    metrics = read_json("run/metrics.json")
    assert metrics["total_flops"] == pytest.approx(1.5e10, abs=2 * metrics["train_flops"] / metrics["steps"])
    assert metrics["train_flops"] < 0.7 * metrics["total_flops"]


def test_a_mixture_reports_each_source(corpus):
    sources = f"data.sources={{a:{{path:'{corpus}/1*',weight:3}},b:{{path:'{corpus}/2*'}}}}"
    train("null", *SPACE, sources)
    metrics = read_json("run/metrics.json")
    assert metrics["valid_bpb"] == pytest.approx(
        0.75 * metrics["valid_bpb/a"] + 0.25 * metrics["valid_bpb/b"]
    )
    assert metrics["passes/a"] == pytest.approx(3 * metrics["passes/b"], rel=0.2)
    commands.blt("eval", "checkpoint=run", "output=eval.json")
    assert read_json("eval.json")["sets"]["b (held out)"]["bpb"] == pytest.approx(
        metrics["valid_bpb/b"], abs=1e-5
    )


@pytest.mark.slow
def test_audio_trains_with_no_tokenizer_and_generates_audio():
    Path("sounds").mkdir()
    period = bytes(round(128 + 100 * math.sin(step * math.tau / 16)) for step in range(16))
    for index in range(30):
        with wave.open(f"sounds/{index}.wav", "wb") as sound:
            sound.setparams((1, 1, 8000, 0, "NONE", ""))
            sound.writeframes(period * (40 + index))
    train(
        "sounds",
        "data.format=raw",
        "data.score_copies=true",  # One tone, over and over.
        "patcher=strided",
        "trainer.max_steps=60",
        "optimizer.lr=0.01",
        "trainer.checkpoint_every=60",
    )
    assert blt.load("run").generate(period * 2, 32, temperature=0) == period * 2


@pytest.mark.slow
def test_fine_tuning_on_pairs_gives_the_responses_and_keeps_the_patcher(trained):
    answers = {"France?": "Paris", "Peru?": "Lima", "Kenya?": "Nairobi"}
    for name, repeats in (("pairs", 30), ("valid", 1)):
        Path(f"{name}.jsonl").write_text(
            "\n".join([json.dumps({"q": q, "a": a}) for q, a in answers.items()] * repeats)
        )
    pairs = ("data.prompt_column=q", "data.response_column=a", "data.valid_path=valid.jsonl")
    options = (
        "data.score_copies=true",  # The pairs are to be learnt by heart.
        "trainer.max_steps=60",
        "trainer.batch_bytes=128",
        "model.context=64",
        "optimizer.lr=0.01",
        "trainer.checkpoint_every=60",
    )
    train("pairs.jsonl", f"init_from={trained}", *pairs, *options, "optimizer.freeze=[hash_tables]")
    before, after = blt.load(trained), blt.load("run")
    assert after.generate(list(answers), temperature=0) == list(answers.values())
    assert after.patcher.config == before.patcher.config
    torch.testing.assert_close(
        *(lm.model.encoder.embedding.hash_tables.state_dict() for lm in (before, after)), atol=0, rtol=0
    )


def test_a_released_model_fine_tunes_and_recalibrates_on_request(corpus, capsys):
    options = (
        f"init_from={FIXTURES}/released-format/meta",
        "optimizer=finetune",
        "model.context=128",
        "patcher.patch_size=3",
    )
    assert "recalibrate=true" in refusal(capsys, *training(corpus, *options))
    train(corpus, *options, "recalibrate=true")
    assert read_json("run/blt/metrics.json")["patch_size"] == pytest.approx(3, rel=0.1)
    assert blt.load("run").model.config.cross_attention.residual_scale == 2


@pytest.mark.slow
def test_every_model_reads_the_same_bytes_in_the_same_order(corpus, monkeypatch):
    original, batches = Module.training_step, []

    def training_step(self, batch, index):
        batches.append((batch.inputs.tolist(), batch.targets.tolist(), batch.segments.lengths))
        return original(self, batch, index)

    def read_by(model, *keys):
        batches.clear()
        keys = (*keys, "model.context=128", "trainer.max_steps=3", "trainer.final_valid_bytes=128")
        train(corpus, f"model={model}", *keys, f"run_dir={model}")
        return [*batches]

    monkeypatch.setattr(Module, "training_step", training_step)
    first = read_by("blt_smoke", *SPACE)
    assert [len(targets) for _, targets, _ in first] == [1024] * 3
    assert first[0] != first[1] != first[2]
    assert read_by("token_tiny", "model.vocab_size=400") == first
    for model in ("byte_tiny", "megabyte_tiny", "hnet_micro"):
        assert read_by(model) == first


def test_a_run_of_both_stages_describes_its_data_once(corpus, capsys):
    def described():
        log = capsys.readouterr().err
        return [log.count(each) for each in (" documents, ", "is held out", "also in the training data")]

    keys = ("entropy.max_steps=2", "trainer.max_steps=2")
    commands.blt(*training(corpus, *keys))
    assert described() == [1, 1, 1]
    commands.blt(*training(corpus, *keys, "stage=blt", "entropy_model=run/entropy_lm", "run_dir=run/other"))
    assert described() == [1, 1, 1]


@pytest.mark.slow
def test_wandb_logs_offline_under_the_runs_id_and_the_profiler_writes_a_trace(corpus, monkeypatch):
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    import wandb

    train(corpus, *SPACE, "logger=wandb", "profiler=pytorch", "trainer.max_steps=6")
    assert wandb.run is None
    wandb.teardown()
    (file,) = Path("run/wandb").glob(f"offline-*/run-{read_json('run/run.json')['id']}.wandb")
    assert b"valid_bpb" in file.read_bytes()
    assert list(Path("run/profile").glob("*.json"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        [],
        ["entropies=live", "optimizer=muon", "optimizer.sparse_hash_updates=true"],
        ["trainer.compile=true", "trainer.activation_checkpointing=true"],
    ],
)
@pytest.mark.parametrize("backend", ["banded", "flash"])
def test_a_gpu_trains_as_the_cpu_does(corpus, options, backend, capsys):
    train(corpus, "trainer.max_steps=20", *[each for each in options if "compile" not in each], "run_dir=cpu")
    train(
        corpus, "trainer.max_steps=20", *options, "trainer.accelerator=cuda", f"trainer.attention={backend}"
    )
    assert f"bfloat16, attention back end: {backend}" in capsys.readouterr().err
    assert logged("run/blt", "bpb") == pytest.approx(logged("cpu/blt", "bpb"), abs=0.05)
    commands.blt("eval", "checkpoint=run", "max_bytes=2048", "output=eval.json")
    assert read_json("eval.json")["bpb"] == pytest.approx(
        read_json("run/blt/metrics.json")["valid_bpb"], abs=0.02
    )


@pytest.mark.gpu
def test_a_deterministic_gpu_run_resumes_exactly(corpus, monkeypatch):
    options = (*SPACE, "trainer.accelerator=cuda", "trainer.deterministic=true", "trainer.max_steps=8")
    train(corpus, *options, "run_dir=unbroken")
    at_step(monkeypatch, [3], terminate)
    with pytest.raises(SystemExit):
        train(corpus, *options)
    train(corpus, *options)
    torch.use_deterministic_algorithms(False)
    assert weights("run") == weights("unbroken")
