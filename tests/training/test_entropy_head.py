"""Entropy patches in one stage. What holds for every model is tested with the zoo's."""

from copy import deepcopy
from itertools import accumulate
from pathlib import Path

import pytest
import torch

import blt
from tests import commands, zoo
from tests.commands import logged, read_json, refusal, start, take_back, train, training, wait, weights

HEAD = ("patcher=entropy_head", "patcher.patch_size=3.5", "trainer.log_every=1")


@pytest.mark.slow
def test_one_stage_keeps_to_its_size_and_resumes_exactly(corpus, capsys):
    keys = (*HEAD, "trainer.max_steps=60", "trainer.checkpoint_every=50")
    train(corpus, *keys)
    assert [each.name for each in Path("run").iterdir() if each.is_dir()] == ["blt"]
    assert not Path(".cache/blt/entropies").exists()
    lm, losses = blt.load("run"), logged("run/blt", "loss/entropy_head")
    assert losses[60] < losses[1] - 1
    text = commands.TEXT[:100_000]
    assert len(text) / len(lm.patches(text)) == pytest.approx(3.5, rel=0.1)
    assert len(lm.with_threshold(0).patches(text[:99])) == 99
    assert lm.generates_with_cache()
    commands.blt("patch", "checkpoint=run", "text=def wrap(text, width)")
    assert b"\xe2\x94\x82".join(lm.patches("def wrap(text, width)")).decode() in capsys.readouterr().out

    whole = weights("run/blt")
    take_back("run/blt", 50)
    train(corpus, *keys)
    assert weights("run/blt") == whole


def test_the_heads_loss_reaches_nothing_else_and_its_flops_count():
    model = zoo.lm("entropy_head").model
    total = model.run_with_terms(zoo.packed(zoo.PROSE[:40])).terms["entropy_head"].total
    grads = torch.autograd.grad(total, [*model.parameters()], allow_unused=True)
    reached = [
        name for (name, _), each in zip(model.named_parameters(), grads, strict=True) if each is not None
    ]
    assert reached == ["entropy_projection.weight", "entropy_head.weight"]
    assert model.config.flops_per_byte(4) == zoo.BLT.flops_per_byte(4) + 2 * 16 * (16 + 260)


def test_the_viewer_and_the_library_show_the_entropies_that_cut(tmp_path):
    lm, text = zoo.lm("entropy_head"), zoo.PROSE[:40]
    entropies, threshold = lm.entropies(text), lm.model.threshold.item()
    assert [*accumulate(map(len, lm.patches(text)))][:-1] == [
        place for place in range(1, len(text)) if entropies[place] > threshold
    ]
    lm.save("model")
    commands.blt("patch", "checkpoint=model", f"text={text.decode()}", "output=text.json")
    shown = read_json("text.json")
    assert (shown["entropies"], shown["threshold"]) == (
        pytest.approx(entropies.tolist(), abs=1e-5),
        threshold,
    )
    Path("text.txt").write_bytes(text)
    commands.blt("patch", "checkpoint=model", "data.path=text.txt", "output=sizes.json")
    assert read_json("sizes.json")["schemes"]["model"]["patch_size_by_threshold"][0] == [0, 1]


def test_the_threshold_keeps_clear_of_a_score_that_many_positions_share():
    model = deepcopy(zoo.lm("entropy_head").model)
    model.calibrations.zero_()
    high = round(1024 / model.config.patch_size) + 8
    for _ in range(40):
        model.calibrate(torch.tensor([3.0] * high + [1.0] * (1024 - high)))
        assert 1.2 < model.threshold < 2.8


@pytest.mark.slow
def test_a_trained_blt_can_get_a_head(trained, corpus):
    keys = (
        *HEAD,
        f"init_from={trained}",
        "recalibrate=true",
        "optimizer.lr=1e-6",
        "trainer.checkpoint_every=2",
    )
    train(corpus, *keys)
    before, after = blt.load(trained), blt.load("run")
    assert (after.patcher, after.model.config.patch_size) == (None, 3.5)
    torch.testing.assert_close(
        after.model.decoder.head.weight, before.model.decoder.head.weight, atol=1e-4, rtol=0
    )
    with pytest.raises(blt.BLTError, match="add patcher=entropy_head"):
        commands.stages("init_from=run", "recalibrate=true", "patcher=space", "model.context=64")
    whole = weights("run/blt")
    take_back("run/blt", 2)
    train(corpus, *keys)
    assert weights("run/blt") == whole


def test_only_a_blt_takes_it(corpus, capsys):
    assert "plain BLT" in refusal(capsys, *training(corpus, *HEAD, "model=hnet_micro"))


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_and_accumulation_do_not_change_it(corpus, strategy):
    train(corpus, *HEAD, "run_dir=alone")
    assert wait(
        start(training(corpus, *HEAD, f"trainer={strategy}", "trainer.micro_batch_bytes=128"), 2)
    ) == [0, 0]
    for column in ("loss", "patch_size"):
        assert logged("run/blt", column) == pytest.approx(logged("alone/blt", column), rel=1e-4)
    assert blt.load("run").model.threshold == pytest.approx(
        blt.load("alone").model.threshold.item(), abs=1e-4
    )


@pytest.mark.gpu
def test_on_a_gpu(corpus):
    train(corpus, *HEAD, "trainer.accelerator=cuda", "trainer.max_steps=20")
    assert logged("run/blt", "patch_size")[20] == pytest.approx(3.5, rel=0.5)
    assert blt.load("run", device="cuda").generate("def ", 12, allow_eos=False)
