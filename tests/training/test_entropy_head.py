"""Entropy patches in one stage. What holds for every model is tested with the zoo's."""

from pathlib import Path

import pytest
import torch

import blt
from tests import commands, zoo
from tests.commands import logged, refusal, start, take_back, train, training, wait, weights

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
    assert reached == ["entropy_norm.weight", "entropy_head.weight"]
    assert model.config.flops_per_byte(4) == zoo.BLT.flops_per_byte(4) + 2 * 16 * 260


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
