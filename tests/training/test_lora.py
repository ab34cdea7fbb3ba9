"""LoRA, frozen weights in bf16, and what frozen parts cost."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

import blt
from blt.training.config import OptimizerConfig
from blt.training.flops import flops_of
from blt.training.optimizer import prepare_weights
from tests import commands, llamas, zoo
from tests.commands import read_json, start, training, wait, weights

TEXT = "def wrap(text, width=70):\n    return lines"
LORA = (
    "optimizer=lora",
    "optimizer.lora_rank=3",
    "optimizer.lora_scale=2",
    "optimizer.lr=0.02",
    "optimizer.eps=1e-5",
)


class Unmerged(Callback):
    def on_train_end(self, _, module):
        self.log_probs = module.lm.log_probs(TEXT)
        self.types = {name: weight.dtype for name, weight in module.model.named_parameters()}
        module.lm.save("saved")


@pytest.fixture(params=["blt", "llama"])
def base(request, trained):
    if request.param == "blt":
        return trained
    llamas.saved("qwen2")
    return "llama"


@pytest.mark.parametrize("frozen", ["fp32", pytest.param("bf16", marks=pytest.mark.slow)])
def test_the_merged_model_scores_as_the_unmerged_one(base, corpus, frozen):
    keys = training(corpus, f"init_from={base}", *LORA, f"trainer.frozen_precision={frozen}")[1:]
    run = blt.train(*keys, callbacks=[unmerged := Unmerged()])
    before, after = blt.load(base), run.load()
    for each in (after, blt.load("saved"), blt.load(run.folder / "checkpoints/step_4.ckpt")):
        torch.testing.assert_close(each.log_probs(TEXT), unmerged.log_probs, atol=1e-4, rtol=0)
    assert (after.log_probs(TEXT) - before.log_probs(TEXT)).abs().max() > 0.01
    assert after.generates_with_cache()
    assert run.metrics["parameters"] == sum(each.numel() for each in before.model.parameters())
    assert (torch.bfloat16 in unmerged.types.values()) == (frozen == "bf16")
    for name, weight in before.model.named_parameters():
        is_matrix = isinstance(before.model.get_submodule(name.removesuffix(".weight")), torch.nn.Linear)
        kept = weight.to(unmerged.types[name.replace(".weight", ".base_layer.weight") if is_matrix else name])
        change = after.model.get_parameter(name) - kept
        assert torch.linalg.matrix_rank(change, atol=1e-5) == 3 if is_matrix else not change.any()


@pytest.mark.slow
@pytest.mark.parametrize("frozen", ["fp32", "bf16"])
def test_two_ranks_agree_with_one_and_resume_exactly(base, corpus, frozen):
    keys = (f"init_from={base}", *LORA, f"trainer.frozen_precision={frozen}", "trainer.checkpoint_every=2")
    commands.train(corpus, *keys, "run_dir=one")
    for strategy in ("ddp", "fsdp"):
        arguments = training(corpus, *keys, f"trainer={strategy}", f"run_dir={strategy}")
        assert wait(start(arguments, 2)) == [0, 0]
        torch.testing.assert_close(
            blt.load(strategy).model.state_dict(), blt.load("one").model.state_dict(), atol=1e-4, rtol=0
        )
        (model,) = Path(strategy).rglob("metrics.json")
        unbroken, last = weights(model.parent), blt.load(model.parent / "checkpoints/step_4.ckpt")
        torch.testing.assert_close(
            last.log_probs(TEXT), blt.load(strategy).log_probs(TEXT), atol=1e-4, rtol=0
        )
        commands.take_back(model.parent, 2)
        assert wait(start(arguments, 2)) == [0, 0]
        assert weights(model.parent) == unbroken


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_under_bf16_frozen_tables_stay_in_bf16_with_every_other_option(trained, corpus, device):
    options = ("activation_checkpointing=true", "precision=bf16", f"accelerator={device}")
    keys = (
        *(f"trainer.{each}" for each in options),
        "optimizer.average_steps=2",
        "watch.prompts=def",
        "watch.every=2",
    )
    commands.train(corpus, f"init_from={trained}", *LORA, "optimizer.freeze=[latent]", *keys)
    stored, before = load_file("run/blt/model/model.safetensors"), blt.load(trained).model.state_dict()
    assert stored["model.encoder.embedding.hash_tables.0.weight"].dtype == torch.bfloat16
    for part in ("latent", "decoder"):
        name = f"{part}.transformer.layers.0.down.weight"
        assert stored[f"model.{name}"].float().equal(before[name].bfloat16().float()) == (part == "latent")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("strided", {"lora_rank": 4}),
        ("strided", {"freeze": ("latent",)}),
        ("strided", {"freeze": ("encoder", "latent")}),
        ("strided", {"freeze": ("encoder",), "lora_rank": 2}),
        ("megabyte", {"freeze": ("latent", "head")}),
        ("byte_lm", {"freeze": ("embedding", "transformer")}),
        ("byte_lm", {"lora_rank": 4}),
    ],
)
def test_frozen_parts_spare_the_products_that_torch_counts(name, options):
    lm = deepcopy(zoo.lm(name))
    batch = lm.prepare(zoo.packed(*[zoo.PROSE[: zoo.CONTEXT - 1]] * 40))
    patch_size = len(batch) / batch.patches.slots if batch.patches else 1.0

    def counted_and_planned():
        with FlopCounterMode(display=False) as counter:
            lm.model.losses(batch).sum().backward()
        return counter.get_flop_counts()["Global"][torch.ops.aten.mm] / len(batch), flops_of(lm.model)(
            patch_size
        )

    counted, planned = counted_and_planned()
    prepare_weights(lm.model, OptimizerConfig(lr=1, **options))
    counted_now, planned_now = counted_and_planned()
    spared = counted - counted_now
    # The counter sees no attention, whose backward pass is spared too where nothing before it trains.
    skips_attention = options.get("freeze", ("",))[0] in ("encoder", "embedding")
    assert spared * 0.99 <= planned - planned_now <= spared * (1.1 if skips_attention else 1.01)


def test_the_plan_puts_lora_on_the_1b_model_within_24_gb():
    adapters = ("optimizer.lora_rank=16", "trainer.activation_checkpointing=true")
    for name, keys in {"full": adapters[1:], "lora": adapters}.items():
        commands.blt("plan", "stage=blt", "model=blt_1b", "gpu=rtx_4090", *keys, f"output={name}.json")
    full, lora = read_json("full.json"), read_json("lora.json")
    assert (full["verdict"]["fits"], lora["verdict"]["fits"]) == (False, True)
    assert lora["memory_gb_per_device"]["ddp"]["at_one_patch_a_byte"] < 24
    assert 2 / 3 < lora["flops_per_byte"]["training"] / full["flops_per_byte"]["training"] < 0.75
