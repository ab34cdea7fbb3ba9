"""The files in examples/, run as their first lines say."""

import ast
import shlex
from functools import partial
from pathlib import Path

import pytest
import torch

import blt
from tests import commands, zoo
from tests.commands import ROOT, logged, read_json, start, stop_at, training, wait, weights

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
# Three rows a step, one a pass: two ranks get unequal shares, and one needs a filler.
UNEVEN = ("trainer.batch_bytes=384", "trainer.micro_batch_bytes=128", "trainer.log_every=1")
SHORT = ("stage=blt", "patcher=space", "trainer.max_steps=5", "data.documents=paragraph")


def arguments_of(name):
    (line,) = (each for each in (ROOT / f"examples/{name}.py").read_text().splitlines() if "train.py" in each)
    return [each.replace("examples/configs", f"{ROOT}/examples/configs") for each in shlex.split(line)[2:]]


def assert_generates_what_it_scores(lm):
    prompt = zoo.PROSE[:100]
    text = lm.generate(prompt, 40, temperature=0, allow_eos=False)
    for length in (0, 17, 39):
        known = prompt + text[:length]
        # Not against itself: two copies in one batch may round differently.
        candidates = dict.fromkeys([text[length], *b"\0 e"])
        chosen, *rivals = lm.score([blt.Document(known + bytes([byte]), len(known)) for byte in candidates])
        assert chosen[0] > max(values for values, _ in rivals)
    assert lm.score([blt.Document(prompt + text, len(prompt))])[0][1]


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_an_example_uses_only_public_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom | ast.Import):
            names = [node.module] if isinstance(node, ast.ImportFrom) else [each.name for each in node.names]
            assert all(name == "blt" or not name.startswith("blt") for name in names)
        if isinstance(node, ast.Attribute):
            assert node.attr == "__init__" or not node.attr.startswith("_")
            assert getattr(node.value, "id", "") != "blt" or node.attr in (*blt.__all__, "lightning")


FIRST_THREE = {"convolution": "train_flops", "auxiliary_loss": "loss/guess", "callback": "documents"}


@pytest.mark.parametrize("name", FIRST_THREE)
@pytest.mark.slow
def test_it_ignores_accumulation_resumes_exactly_loads_and_generates_what_it_scores(
    corpus, name, monkeypatch
):
    options = (*SHORT, *UNEVEN, *arguments_of(name))
    commands.train(corpus, *options, "trainer.micro_batch_bytes=999", "run_dir=at_once")
    commands.train(corpus, *options, "run_dir=unbroken")
    stop_at(3, monkeypatch)
    with pytest.raises(SystemExit, match="143"):
        commands.train(corpus, *options)
    commands.train(corpus, *options)
    assert weights("run") == weights("unbroken")
    for column in ("loss", "grad_norm", FIRST_THREE[name]):
        assert logged("run", column) == logged("unbroken", column)
        assert logged("run", column) == pytest.approx(logged("at_once", column), rel=1e-4)
        assert logged("run", column)[5] > 0
    assert_generates_what_it_scores(blt.load("run", trust_code=True))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", FIRST_THREE)
def test_two_ranks_equal_one_and_resume_exactly(corpus, name, strategy):
    options = (*SHORT, *UNEVEN, *arguments_of(name))
    commands.train(corpus, *options, "run_dir=alone")
    arguments = training(corpus, *options, f"trainer={strategy}")
    assert wait(start(arguments, 2, before=partial(stop_at, 3))) == [143, 143]
    assert wait(start(arguments, 2)) == wait(start([*arguments, "run_dir=unbroken"], 2)) == [0, 0]
    assert weights("run") == weights("unbroken")
    for column in ("loss", "grad_norm", "valid_bpb", FIRST_THREE[name]):
        assert logged("run", column) == pytest.approx(logged("alone", column), rel=1e-4)
    lm, alone = (blt.load(folder, trust_code=True) for folder in ("run", "alone"))
    torch.testing.assert_close(lm.log_probs(zoo.PROSE), alone.log_probs(zoo.PROSE), atol=2e-3, rtol=0)
    assert_generates_what_it_scores(lm)


def test_an_auxiliary_loss_stays_out_of_bits_per_byte():
    Path("d.jsonl").write_text("\n".join(f'"{str(n) * 63:.63}"' for n in range(16)))
    Path("v.txt").write_text("valid")
    once = ("data.valid_path=v.txt", "trainer.max_steps=1", "optimizer.lr=1e-30", "data.documents=file")
    commands.train("d.jsonl", *SHORT, *arguments_of("auxiliary_loss"), *once)
    for data, reported in (
        ("d.jsonl", logged("run", "bpb")[1]),
        ("v.txt", read_json("run/metrics.json")["valid_bpb"]),
    ):
        commands.blt("eval", "checkpoint=run", "trust_code=true", f"data.path={data}", "output=eval.json")
        assert reported == pytest.approx(read_json("eval.json")["bpb"], abs=1e-5)
    loss, next_byte, guess = (logged("run", column)[1] for column in ("loss", "loss/next_byte", "loss/guess"))
    assert loss == pytest.approx(next_byte + 0.3 * guess)


def test_a_mixer_takes_one_file_and_one_yaml_and_keeps_the_cache(corpus, caplog):
    commands.train(corpus, *SHORT, *arguments_of("mixer"))
    with pytest.raises(blt.BLTError, match=r"GatedConvolution.*trust_code"):
        blt.load("run")
    lm = blt.load("run", trust_code=True)
    assert type(lm.model.decoder.transformer.layers[0]).__name__ == "GatedConvolution"
    assert lm.model.why_uncached() is None
    assert_generates_what_it_scores(lm)
    assert read_json("run/metrics.json")["train_flops"] > 0


def test_a_model_takes_one_file_and_one_yaml():
    lm = blt.build(f"--config-dir={ROOT}/examples/configs", "model=conv_blt", "model.taps=3", "patcher=space")
    assert lm.model.convolution.kernel_size == (3,)


def test_a_patcher_with_fitted_state_takes_one_file_and_one_yaml(corpus):
    commands.train(corpus, "stage=blt", *arguments_of("patcher"))
    assert read_json("run/metrics.json")["patch_size"] == pytest.approx(4.5, rel=0.2)
    lm = blt.load("run", trust_code=True)
    assert lm.patches("   q   q") == [b"   q", b"   q"]
    assert_generates_what_it_scores(lm)


@pytest.mark.slow
def test_an_objective_takes_one_file_and_one_yaml_and_its_teacher_is_never_saved(corpus, trained):
    commands.train(corpus, *SHORT, *arguments_of("objective"), f"objective.teacher={trained}")
    commands.train(corpus, *SHORT, "run_dir=plain")
    assert logged("run", "loss/teacher")[5] > 0
    assert weights("run") != weights("plain")
    for file in ("model/model.safetensors", "checkpoints/step_00000005.ckpt/__0_0.distcp"):
        assert Path("run", file).stat().st_size == Path("plain", file).stat().st_size
    assert read_json("run/metrics.json")["train_flops"] is None
    assert blt.load("run")


def test_a_plain_torch_loop_learns(capsys):
    from examples import torch_loop

    Path("text").write_bytes(commands.TEXT)
    torch_loop.main("text", "model", steps=20)
    assert "step 20" in capsys.readouterr().out
    assert blt.load("model").loss(commands.TEXT[:500]) < 4


@pytest.mark.slow
def test_a_stock_trainer_learns(corpus):
    from examples import stock_trainer

    stock_trainer.main(str(corpus), "saved", steps=8)
    (file,) = Path("saved").glob("*.ckpt")
    assert blt.load(file).loss(commands.TEXT[:500]) < 5
