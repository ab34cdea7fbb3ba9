"""A model that adds heads or cuts its own patches, started from one that does neither."""

from copy import deepcopy
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import blt
from blt.config.plugins import Plugin
from blt.models.build import initialised, new_model
from blt.nn.config import UnknownCost
from examples.auxiliary_loss import GuessingBLT, GuessingBLTConfig
from examples.next_bytes import NextBytesBLT, NextBytesConfig
from examples.own_patches import OwnPatchesConfig
from tests import commands, zoo
from tests.commands import ROOT, logged, read_json, refusal, start, stop_at, training, wait, weights
from tests.generation.test_generation import check_cache_against_full_pass
from tests.test_examples import UNEVEN, arguments_of

EXAMPLES = {"next_bytes": ("heads", "loss/byte_4"), "own_patches": ("next_byte", "loss/encoder_head")}
HEADS = "+model._target_=examples.next_bytes.NextBytesConfig"


def like_the_zoos(cls, **options):
    return cls(**{field.name: getattr(zoo.BLT, field.name) for field in fields(zoo.BLT)} | options)


def from_pretrained(name, trained):
    return [each.replace("RUN", str(trained)) for each in arguments_of(name)]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_starts_from_a_pretrained_model_keeps_to_a_budget_and_has_the_cache(
    name, corpus, trained, capsys
):
    assert len((ROOT / f"examples/{name}.py").read_text().splitlines()) < 50
    (added, column), keys = EXAMPLES[name], from_pretrained(name, trained)
    old, new = blt.load(trained).model.state_dict(), blt.build(*keys).model.state_dict()
    assert all(new[key].equal(value) for key, value in old.items())

    commands.train(
        corpus, *keys, "stage=blt", "trainer.max_flops=6e9", "trainer.budget_includes_entropy=false"
    )
    (line,) = {each for each in capsys.readouterr().err.splitlines() if each.startswith("New weights")}
    assert {*line.rstrip(".").partition(": ")[2].split(", ")} - {
        "threshold",
        "calibrations",
        "recent_scores",
    } == {added}
    metrics, lm = read_json("run/metrics.json"), blt.load("run", trust_code=True)
    assert 0.85 * 6e9 < metrics["train_flops"] <= 1.02 * 6e9
    assert logged("run", column)
    assert lm.generates_with_cache()
    check_cache_against_full_pass(lm, [0, 30, 200], 40)


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_the_same_on_two_ranks_and_resumes_exactly(name, strategy, corpus, trained):
    options = (*from_pretrained(name, trained), *UNEVEN, "stage=blt", "trainer.max_steps=5")
    commands.train(corpus, *options, "trainer.micro_batch_bytes=999", "run_dir=alone")
    arguments = training(corpus, *options, f"trainer={strategy}")
    assert wait(start(arguments, 2, before=partial(stop_at, 3))) == [143, 143]
    assert wait(start(arguments, 2)) == wait(start([*arguments, "run_dir=unbroken"], 2)) == [0, 0]
    assert weights("run") == weights("unbroken")
    for column in ("loss", "grad_norm", "patch_size", EXAMPLES[name][1]):
        assert logged("run", column) == pytest.approx(logged("alone", column), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 6])
def test_training_keeps_a_models_own_patches_at_their_size(size, corpus, trained):
    keys = (f"+model.patch_size={size}", "trainer.max_steps=80", "trainer.log_every=40", "stage=blt")
    commands.train(corpus, *from_pretrained("own_patches", trained), *keys)
    assert logged("run", "patch_size")[80] == pytest.approx(size, rel=0.1)


@pytest.mark.parametrize("draft", [0, 3])
def test_a_model_with_its_own_patches_has_a_threshold_and_a_cache(library, draft):
    lm = blt.LanguageModel(initialised(like_the_zoos(OwnPatchesConfig), 0).eval())
    scores = lm.model.run(blt.Batch.of_texts([zoo.PROSE[:47]])).states["patch_scores"][1:].sort().values
    coarse = lm.with_threshold(float(scores[-10:-8].mean()))
    assert [len(each.patches(zoo.PROSE[:47])) for each in (lm, coarse)] == [47, pytest.approx(10, abs=1)]
    check_cache_against_full_pass(coarse, [0, 5, 100], 60)
    assert coarse.generate(b"The", 40, seed=0, draft=draft) == coarse.generate(b"The", 40, seed=0)


def test_a_forward_pass_that_keeps_its_logits_can_keep_the_cache_beside_a_head(caplog):
    cached = type("Cached", (GuessingBLT,), {"new_cache": blt.BLT.new_cache})(
        like_the_zoos(GuessingBLTConfig)
    )
    lm = blt.LanguageModel(cached.eval(), zoo.patcher("space"))
    check_cache_against_full_pass(lm, [5], 20)
    assert "without a cache" not in caplog.text
    assert "no new_cache" in GuessingBLT(cached.config).why_uncached()


def test_added_linear_layers_are_counted_and_a_new_forward_pass_is_not():
    config, batch = (
        like_the_zoos(NextBytesConfig),
        zoo.lm("space").prepare(blt.Batch.of_texts([zoo.PROSE[:47]])),
    )
    output = (model := initialised(config, 0)).run(batch, with_states=True)
    with FlopCounterMode(display=False) as counter:
        model.extra_terms(output, batch)
    added = config.flops_per_byte(4) - zoo.BLT.flops_per_byte(4)
    assert added == pytest.approx(counter.get_total_flops() / len(batch))
    with pytest.raises(UnknownCost, match=r"GuessingBLTConfig\.flops_per_byte"):
        like_the_zoos(GuessingBLTConfig).flops_per_byte(4)


@dataclass(frozen=True, kw_only=True)
class DeclaringConfig(NextBytesConfig):
    builds_on_meta = True

    def build(self):
        return NextBytesBLT(self)


def test_what_is_declared_decides_how_a_model_is_built_and_changes_no_weight():
    def is_deferred(config):
        return new_model(config, 0).decoder.head.weight.is_meta

    own_mixer = replace(zoo.BLT, decoder=zoo.stack(mixer=Plugin("tests.own_parts.RunningMean")))
    assert [*map(is_deferred, (zoo.BLT, like_the_zoos(DeclaringConfig)))] == [True, True]
    assert [*map(is_deferred, (own_mixer, like_the_zoos(NextBytesConfig)))] == [False, False]
    plain, declaring = (
        blt.build("model=blt_smoke", "patcher=space", target).model.state_dict()
        for target in (HEADS, f"+model._target_={__name__}.DeclaringConfig")
    )
    torch.testing.assert_close(plain, declaring, atol=0, rtol=0)


def test_init_from_takes_typed_keys_with_those_that_follow_them(trained, caplog):
    caplog.set_level("INFO")
    old = blt.load(trained).model
    model = blt.build(f"init_from={trained}", "model.encoder.dropout=0.1", "model.latent.layers=2").model
    assert (model.config.decoder.dropout, model.config.latent.width) == (0.1, old.config.latent.width)
    assert "start afresh: latent.transformer.layers.1." in caplog.text
    plain = blt.build("model=blt_smoke", "patcher=space", "model.latent.layers=2").model.state_dict()
    torch.testing.assert_close(model.state_dict(), plain | old.state_dict(), atol=0, rtol=0)


def test_a_table_for_other_ngrams_starts_afresh_though_its_shape_fits(trained, caplog):
    caplog.set_level("INFO")
    tables = blt.build(f"init_from={trained}", "model.ngrams.sizes=[3,5]").model.encoder.embedding.hash_tables
    old = blt.load(trained).model.encoder.embedding.hash_tables
    assert [each.weight.equal(before.weight) for each, before in zip(tables, old, strict=False)] == [
        True,
        False,
    ]
    assert "start afresh: encoder.embedding.hash_tables.1." in caplog.text
    assert "hash_tables.5." in caplog.text.partition("Left out")[2]


@pytest.mark.slow
def test_heads_can_be_dropped_again_and_a_runs_own_config_repeats_it(corpus, trained):
    commands.train(corpus, f"init_from={trained}", HEADS, "+model.bytes_ahead=2", "stage=blt")
    commands.blt("train", "--config-path=run", "--config-name=config", "run_dir=again")
    assert weights("again") == weights("run")
    assert len(blt.build("init_from=run", "trust_code=true").model.heads) == 1
    assert (
        type(blt.build("init_from=run", "trust_code=true", "+model._target_=blt.BLTConfig").model) is blt.BLT
    )


def test_a_model_file_of_the_users_changes_only_its_own_keys(trained):
    keys = (f"--config-dir={ROOT}/examples/configs", "model=conv_blt", f"init_from={trained}")
    config = blt.build(*keys).model.config
    assert (config.taps, config.encoder) == (4, blt.load(trained).model.config.encoder)


def test_a_preset_cannot_replace_the_model_of_init_from(corpus, trained, capsys):
    assert "one by one" in refusal(capsys, *training(corpus, f"init_from={trained}", "model=blt_tiny"))


def test_an_attached_linear_head_is_saved_and_any_other_is_refused():
    lm = deepcopy(zoo.lm("space"))
    lm.model.probe, lm.model.score = nn.Linear(16, 3), nn.Linear(16, 1, bias=False)
    lm.save("model")
    loaded = blt.load("model")
    torch.testing.assert_close(loaded.model.state_dict(), lm.model.state_dict(), atol=0, rtol=0)
    assert loaded.generates_with_cache()
    lm.model.deep = nn.Sequential(nn.Linear(16, 3))
    with pytest.raises(blt.BLTError, match="would not load"):
        lm.save("other")
    assert not Path("other").exists()
