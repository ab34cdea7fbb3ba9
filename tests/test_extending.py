"""A user's own parts."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import blt
from blt.batch import Segment
from blt.config.plugins import Plugin
from blt.models.build import initialised
from blt.objective import Tempered
from tests import commands, own_parts, zoo
from tests.commands import logged, read_json, refusal, start, stop_at, train, training, wait, weights
from tests.generation.test_generation import check_cache_against_full_pass

SPACE = ("stage=blt", "patcher=space")
STOCK = "+model._target_=tests.own_parts.StockLayersConfig"


def test_parameters_and_buffers_have_their_constructors_values_by_the_seed():
    before = torch.get_rng_state()
    one, again, other = (
        blt.build("model=blt_smoke", "patcher=space", STOCK, f"seed={seed}").model for seed in (1, 1, 2)
    )
    plain = blt.build("model=blt_smoke", "patcher=space", "seed=1").model
    assert torch.get_rng_state().equal(before)
    torch.testing.assert_close(one.state_dict(), again.state_dict(), atol=0, rtol=0)
    assert one.noise.equal(again.noise)
    assert not one.extra.weight.equal(other.extra.weight)
    assert 0.9 * 260**-0.5 < one.extra.weight.abs().max() <= 260**-0.5
    assert (one.extra.bias == 0.5).all()
    assert (one.copy == 32).all()
    for name, value in plain.state_dict().items():
        assert one.state_dict()[name].equal(value * (2 if name == "decoder.head.weight" else 1))


@pytest.mark.slow
def test_stock_layers_train_resume_and_load_whole(corpus, monkeypatch, capsys):
    options = (*SPACE, STOCK, "seed=3", "optimizer=muon")
    train(corpus, *options, "run_dir=unbroken")
    assert "define StockLayersConfig.flops_per_byte" in capsys.readouterr().err
    stop_at(2, monkeypatch)
    with pytest.raises(SystemExit):
        train(corpus, *options)
    train(corpus, *options)
    assert weights("run") == weights("unbroken")
    model, fresh = blt.load("run", trust_code=True).model, blt.build("experiment=smoke", *options).model
    assert model.twin.weight is model.extra.weight
    assert model.calls == 4
    assert model.noise.equal(fresh.noise)
    assert model.turn.equal(fresh.turn)
    assert blt.build("init_from=run", "trust_code=true").model.noise.equal(fresh.noise)
    assert model.gate != fresh.gate
    metrics = read_json("run/metrics.json")
    assert metrics["total_flops"] is metrics["flops_per_byte"] is None
    commands.blt("eval", "checkpoint=run", "trust_code=true", "max_bytes=2048", "output=eval.json")
    assert read_json("eval.json")["bpb"] == pytest.approx(metrics["valid_bpb"], abs=1e-5)
    commands.blt("report", "runs=run", "output=report")
    commands.blt("plan", "experiment=smoke", *options)
    assert capsys.readouterr().out.count("unknown") >= 4
    assert "flops_per_byte" in refusal(
        capsys, *training(corpus, *options, "trainer.max_flops=1e10", "run_dir=b")
    )


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_stock_layers_shard_and_resume(corpus, strategy):
    arguments = training(corpus, *SPACE, STOCK, f"trainer={strategy}", "trainer.micro_batch_bytes=256")
    assert wait(start(arguments, 2, before=partial(stop_at, 2))) == [143, 143]
    assert wait(start(arguments, 2)) == wait(start([*arguments, "run_dir=unbroken"], 2)) == [0, 0]
    assert weights("run") == weights("unbroken")
    model = blt.load("run", trust_code=True).model
    assert (model.calls, model.gate != 0.25, model.twin.weight is model.extra.weight) == (8, True, True)


def test_a_model_needs_only_forward_and_may_serve_as_the_entropy_model(corpus):
    Path("conf/model").mkdir(parents=True)
    Path("conf/model/bigram.yaml").write_text("_target_: tests.own_parts.BigramConfig\ncontext: 64")
    train(corpus, "--config-dir=conf", "entropy.model=bigram", "entropy.max_steps=3")
    for folder in ("run/entropy_lm", "run"):
        with pytest.raises(blt.BLTError, match="trust_code"):
            blt.load(folder)
        lm = blt.load(folder, trust_code=True)
        text = lm.generate(b"def", 150, temperature=0, allow_eos=False)
        assert -lm.log_probs(b"def" + text)[3:].max() < 5.5
    check_cache_against_full_pass(lm, [3, 9], 10)


def test_a_model_that_chooses_its_patches_is_counted_at_their_size(corpus):
    train(corpus, "stage=blt", "+model._target_=tests.own_parts.OwnPatchesConfig", "trainer.max_flops=1e9")
    metrics, lm = read_json("run/metrics.json"), blt.load("run", trust_code=True)
    assert metrics["patch_size"] == pytest.approx(8, rel=0.03)
    assert metrics["total_flops"] == pytest.approx(1e9, abs=metrics["total_flops"] / metrics["steps"])
    assert lm.patches("0123456789") == [b"01234567", b"89"]
    assert len(lm.states("0123456789").patches) == 2


@pytest.mark.parametrize("gain", [1.0, 0.0])
@pytest.mark.parametrize(("shift", "cause"), [(-1, "reads the future"), (1, "reads across the edge")])
def test_a_model_that_reads_the_future_or_its_neighbour_is_refused_even_behind_a_zero(
    corpus, capsys, shift, gain, cause
):
    options = (
        "+model._target_=tests.own_parts.RollingConfig",
        f"+model.shift={shift}",
        f"+model.gain={gain}",
    )
    assert cause in refusal(capsys, *training(corpus, *SPACE, *options))


def shifted(_, __, output):
    return output + output.roll(1, 0) * (torch.arange(len(output)) > 0)[:, None]


class Shifted(nn.Module):
    def forward(self, x):
        return shifted(None, None, x)


CHANGES = {
    "wrapped layer": lambda model: setattr(
        model.decoder, "norm", nn.Sequential(model.decoder.norm, Shifted())
    ),
    "hook": lambda model: model.encoder.embedding.register_forward_hook(shifted),
    "hook on a mixer": lambda model: model.decoder.transformer.layers[0].register_forward_hook(shifted),
    "hook within a mixer": lambda model: model.decoder.transformer.layers[0].qkv.register_forward_hook(
        shifted
    ),
    "hook on the model": lambda model: model.register_forward_hook(shifted),
    "shared layer": lambda model: model.decoder.transformer.layers.append(
        model.decoder.transformer.layers[0]
    ),
    "borrowed cache": lambda model: (
        setattr(model, "__class__", type("Mine", (blt.BLT,), {"new_cache": blt.BLT.new_cache})),
        model.encoder.embedding.register_forward_hook(shifted),
    ),
    "bias": lambda model: setattr(model.decoder.head, "bias", nn.Parameter(torch.arange(260.0) / 99)),
    "subclass": lambda model: setattr(
        model,
        "__class__",
        type("Mine", (blt.BLT,), {"forward": lambda self, batch: -blt.BLT.forward(self, batch)}),
    ),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("draft", [0, 3])
@pytest.mark.slow
def test_generation_follows_a_changed_forward_pass_and_says_when_it_has_no_cache(change, draft, caplog):
    stock, prompt = zoo.lm("space"), zoo.PROSE[:30]
    lm = blt.LanguageModel(deepcopy(stock.model), stock.patcher)
    CHANGES[change](lm.model)
    expected = prompt
    for _ in range(30):
        start = max(len(expected) // 24 - 1, 0) * 24
        batch = lm.prepare(blt.Batch.pack([zoo.Segment.of(expected, start)]))
        expected += bytes([int(lm.model(batch)[-1, 4:].argmax())])
    options = {"temperature": 0, "allow_eos": False, "draft": draft}
    assert lm.generate(prompt, 30, **options) == expected[30:] != stock.generate(prompt, 30, **options)
    assert caplog.text.count("without a cache") == (change not in ("hook within a mixer", "bias"))


@pytest.mark.parametrize("target", ["tests.own_parts.RunningMean", "examples.mixer.GatedConvolution"])
def test_any_mixer_in_any_stack_generates_what_it_scores(target):
    stack = partial(zoo.stack, mixer=(Plugin(target), "attention"))
    model = initialised(replace(zoo.BLT, encoder=stack(), latent=stack(width=32), decoder=stack(window=7)), 0)
    source = initialised(replace(zoo.BYTE_LM, mixer=Plugin(target)), 0)
    lm = blt.LanguageModel(
        model, zoo.EntropyPatcher(zoo.EntropyConfig(threshold=5.05, reset_at_newline=True), source)
    )
    assert 5 < len(lm.patches(zoo.PROSE[:47])) < 42
    for prompt_lengths in ([5], [0, 47, 100]):
        check_cache_against_full_pass(lm, prompt_lengths, 30)
    assert lm.generate(b"The", 40, seed=0, draft=3) == lm.generate(b"The", 40, seed=0)


def test_an_entropy_rule_gets_stage_one_and_its_entropies(corpus, trained):
    train(
        corpus, f"entropy_model={trained}", "patcher=custom", "patcher._target_=tests.own_parts.AboveMedian"
    )
    assert read_json("run/blt/metrics.json")["patch_size"] == pytest.approx(2, rel=0.2)
    check_cache_against_full_pass(blt.load("run", trust_code=True), [7], 20)


def test_a_tempered_model_is_the_one_that_fits_the_text_read_at_that_temperature():
    batch = blt.Batch.pack([Segment.of(b"aaab", stop=4)])
    logits = torch.zeros(260, requires_grad=True)
    optimizer = torch.optim.Adam([logits], lr=0.1)
    for _ in range(300):
        optimizer.zero_grad()
        Tempered(2)(blt.Output(logits.expand(4, -1)), batch)["next_byte"].total.backward()
        optimizer.step()
    a, b = logits.detach().softmax(0)[batch.targets[-2:]]
    assert a / b == pytest.approx(3**0.5, rel=0.01)


@pytest.mark.slow
def test_a_built_in_objective_needs_no_trust_and_can_be_left_out(corpus):
    train(corpus, *SPACE, "objective=tempered")
    commands.blt("train", "continue_from=run", "run_dir=longer", "trainer.max_steps=6")
    assert "Tempered" in Path("longer/blt/config.yaml").read_text()
    assert commands.stages("experiment=small_data")[-1].objective
    assert not commands.stages("experiment=small_data", "~objective")[-1].objective


def test_an_objective_reads_the_models_states(corpus):
    train(corpus, *SPACE, "+objective._target_=tests.own_parts.SmallStates", "trainer.log_every=1")
    assert logged("run", "loss/size")[1] == pytest.approx(32, rel=0.01)  # After a norm, 1 for each channel.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["+model._target_=nowhere.Config"], "there is no nowhere.py"),
        (["+model._target_=tests.own_parts.Missing"], "has no attribute 'Missing'"),
        (["+model._target_=tests.own_parts.StockLayers"], "must subclass blt.ModelConfig"),
        (["model._target_=tests.own_parts.StockLayersConfig"], "write +model._target_"),
        (["model.encoder.mixer=lstm"], "mixer must be attention, convolution, mamba2"),
        (["+model.encoder.mixer._target_=blt.Mixer"], "must define mix"),
        (
            ["+callbacks.a._target_=examples.callback.CountDocuments", "+callbacks.a.b=1"],
            "does not take these",
        ),
        (["+callbacks.a.every=1"], "_target_ is missing"),
        (["+loggers.a._target_=examples.callback.CountDocuments"], "must subclass lightning.Logger"),
        (["+objective._target_=tests.own_parts.WithTrainedWeight"], "neither trained nor saved"),
        (["objective=tempered", "objective.temperature=0"], "must be a number above 0"),
        (["patcher=custom", "patcher._target_=tests.own_parts.ForgetsItsFit"], "in buffers"),
    ],
)
def test_a_mistake_in_naming_a_part_is_refused(corpus, capsys, options, message):
    assert message in refusal(capsys, *training(corpus, *SPACE, *options))


def test_an_error_in_the_users_code_keeps_its_traceback(corpus):
    Path("broken_module.py").write_text("import not_installed")
    with pytest.raises(ModuleNotFoundError, match="not_installed"):
        train(corpus, *SPACE, "+model._target_=broken_module.Config")
    with pytest.raises(FileNotFoundError):
        train(corpus, *SPACE, "+callbacks.a._target_=tests.own_parts.Faulty")


def test_a_model_that_its_config_would_not_build_is_not_saved():
    lm = blt.LanguageModel(own_parts.StockLayers(zoo.BLT), zoo.patcher("space"))
    weights = dict(lm.model.named_parameters())
    assert (weights.pop("copy") == zoo.BLT.decoder.width).all()
    assert all(weight.abs().max() < 3 for weight in weights.values())
    with pytest.raises(blt.BLTError, match="would not load"):
        lm.save("model")


@pytest.mark.slow
def test_peft_recognises_the_layers(caplog):
    from peft import LoraConfig, inject_adapter_in_model

    lm = deepcopy(zoo.lm("space"))
    assert type(lm.model.decoder.head) is nn.Linear
    assert type(lm.model.encoder.embedding.ids) is nn.Embedding
    inject_adapter_in_model(
        LoraConfig(r=2, target_modules=["qkv", "down", "ids"], init_lora_weights=False), lm.model
    )
    lm.loss(zoo.PROSE).backward()
    assert all((weight.grad is not None) == ("lora_" in name) for name, weight in lm.model.named_parameters())
    text = lm.generate(b"The", 10, temperature=0, allow_eos=False)
    assert text != zoo.lm("space").generate(b"The", 10, temperature=0, allow_eos=False)
