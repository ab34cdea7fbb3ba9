"""Which kernels a GPU runs."""

from copy import deepcopy
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from torch.nn.attention import varlen

import blt
from blt.batch import Segments
from blt.models.build import initialised, skeleton
from blt.nn.layers import weights_from
from blt.nn.mixers.attention import Attention
from blt.training.config import OptimizerConfig
from blt.training.model import compile_layers
from blt.training.optimizer import Optimizer
from tests import commands, llamas, simulated_gpu, zoo

pytestmark = pytest.mark.gpu

# The two that are left out only hold what the others share.
PRESETS = sorted({file.stem for file in commands.ROOT.glob("configs/model/*.yaml")} - {"blt", "hnet"})


def flash_calls(work):
    with (
        mock.patch.object(varlen, "varlen_attn", wraps=varlen.varlen_attn) as flash,
        torch.autocast("cuda", torch.bfloat16),
    ):
        work()
    return flash.call_count


@cache
def runs_flash(stack):
    with weights_from(lambda layer: torch.zeros_like(layer.weight, device="cuda")):
        layer = Attention(stack, 0)
    return flash_calls(lambda: layer.mix(torch.ones(3, stack.width, device="cuda"), Segments.of([3], "cuda")))


@pytest.mark.parametrize("preset", PRESETS)
def test_each_kind_of_attention_layer_of_a_preset_runs_flash_attention(preset):
    model = skeleton(commands.stages(f"model={preset}")[-1].model)
    stacks = {layer.config for layer in model.modules() if isinstance(layer, Attention)}
    assert all(map(runs_flash, stacks))
    assert stacks or preset in ("entropy_cnn", "hnet_local_tiny", "local_lean")


@pytest.mark.parametrize("family", llamas.FAMILIES)
def test_each_llama_family_runs_flash_attention(family):
    llamas.saved(family)
    lm, found = blt.load("llama", device="cuda"), []
    assert flash_calls(lambda: found.append(lm.loss(zoo.PROSE).item())) == 2
    assert found[0] == pytest.approx(blt.load("llama", device="cpu").loss(zoo.PROSE).item(), rel=0.02)


def test_a_compiled_step_is_the_plain_one_and_its_kernels_build_for_an_h100():
    encoder, decoder = zoo.stack(1, mixer="convolution"), zoo.stack(1, window=7)
    sizes = {"encoder": encoder, "latent": zoo.stack(1, 32, qk_norm=True), "decoder": decoder}
    config = replace(zoo.BLT, **sizes, ngrams=zoo.NgramConfig((3,), rows=53, recall=(2,)))
    batch = zoo.patcher("space").patch(zoo.packed(zoo.PROSE, zoo.PROSE[:50])).to("cuda")
    compiled = deepcopy(plain := initialised(config, 0).cuda())
    compile_layers(compiled)

    def losses(model):
        optimizer, found = Optimizer(model, OptimizerConfig(lr=0.01)), []
        for _ in range(5):
            with torch.autocast("cuda", torch.bfloat16):
                found.append(model.losses(batch).mean())
            found[-1].backward()
            optimizer.scale_and_clip(torch.ones((), device="cuda"))
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(found).tolist()

    expected = losses(plain)
    assert expected[-1] < expected[0] - 0.5
    if not simulated_gpu.is_on():
        assert losses(compiled) == pytest.approx(expected, abs=0.02)
        return
    from tests.simulated_gpu.compiler import for_each_graph

    cubins = []
    with for_each_graph(lambda run, inductor: cubins.append(inductor.cubins()) or run):
        assert losses(compiled) == pytest.approx(expected, abs=0.02)
    assert len(cubins) == 5  # The model and the loss, each both ways, and the update.
    assert all(graph and all(each.startswith(b"\x7fELF") for each in graph) for graph in cubins)
