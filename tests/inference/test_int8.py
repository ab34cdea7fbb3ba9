"""Weights in 8 bits. These models are tiny, so every layer is made to count as large."""

from copy import deepcopy
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import blt
from blt.config.schema import flatten
from blt.formats.weights import TensorFiles
from blt.models.build import initialised
from blt.nn import int8
from blt.nn.int8 import Int8Layer, Int8Linear, Int8Table
from blt.nn.numpy_twins import NumpyBackend
from tests import commands, zoo

NAMES = zoo.partly_slow([*zoo.MODELS, "token_ngrams"])


@pytest.fixture
def _all_layers(monkeypatch):
    monkeypatch.setattr(int8, "_LEAST_VALUES", 1)
    monkeypatch.setattr(int8, "_LEAST_ENTRIES", 8)
    monkeypatch.setattr(int8, "_VALUES_AT_ONCE", 500)


def rounded(name):
    return deepcopy(zoo.lm(name)).to(dtype="int8")


def uneven(rows, width):
    """Each row has a size of its own, and the first is zero."""
    draws = torch.Generator().manual_seed(rows * width)
    weight = torch.randn(rows, width, generator=draws) * 10 ** torch.randn(rows, 1, generator=draws)
    return weight * (torch.arange(rows) > 0)[:, None]


@given(st.integers(1, 400), st.integers(1, 40), st.integers(0, 9), st.sampled_from([500, 2**20]))
def test_a_product_is_that_of_weights_within_half_a_step(outputs, inputs, rows, at_once):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(int8, "_VALUES_AT_ONCE", at_once)
        weight, x = uneven(outputs, inputs), torch.randn(rows, inputs, generator=torch.Generator())
        layer, sizes = Int8Linear(weight.shape, weight.__getitem__), weight.abs().amax(1)
        assert ((layer.weight - weight).abs() <= 1.01 * sizes[:, None] / 255).all()
        twin = NumpyBackend(torch.device("cpu")).twin(layer)
        for found in (layer(x), layer(x[None])[0], *([torch.from_numpy(twin(x.numpy()))] if rows else [])):
            assert found.shape == (rows, outputs)
            assert ((found - x @ layer.weight.T).abs() <= 1e-4 * sizes).all()


@given(st.integers(1, 30), st.integers(1, 40))
def test_so_are_a_tables_entries(entries, width):
    weight, ids = uneven(entries, width), torch.arange(entries).repeat(2, 1)
    table = Int8Table(weight.shape, weight.__getitem__)
    for found in (table(ids), torch.from_numpy(NumpyBackend(torch.device("cpu")).twin(table)(ids.numpy()))):
        assert ((found - weight).abs() <= 1.01 * weight.abs().amax(1, keepdim=True) / 255).all()


@pytest.mark.parametrize("rows", [1, 50])
def test_a_product_takes_what_autocast_gives(rows):
    weight, x = uneven(16, 32), torch.ones(rows, 32)
    layer = Int8Linear(weight.shape, weight.__getitem__)
    with torch.autocast("cpu", torch.bfloat16):
        out = layer(x.bfloat16())
    assert ((out - layer(x)).abs() <= 0.02 * weight.abs().sum(1)).all()


def test_gradients_reach_the_input():
    weight, x = uneven(9, 4), torch.ones(1, 4, requires_grad=True)
    layer = Int8Linear(weight.shape, weight.__getitem__)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad[0], layer.weight.sum(0))


@pytest.mark.usefixtures("_all_layers")
@pytest.mark.parametrize("name", NAMES)
def test_scores_stay_near_and_no_boundary_moves(name):
    exact, lm = zoo.lm(name), rounded(name)
    errors = (lm.log_probs(zoo.PROSE) - exact.log_probs(zoo.PROSE)).abs()
    assert 0 < errors.mean() < 0.05
    assert repr(lm) == repr(exact)
    if zoo.has_patches(name):
        assert lm.patches(commands.TEXT[:3000]) == exact.patches(commands.TEXT[:3000])
    if name in ("global", "entropy_head"):
        assert lm.entropies(zoo.PROSE).equal(exact.entropies(zoo.PROSE))


@pytest.mark.usefixtures("_all_layers")
@pytest.mark.parametrize("name", NAMES)
def test_a_request_gives_what_it_gives_alone_and_what_scoring_says(name, library):
    lm, options = rounded(name), {"seed": 0, "allow_eos": False, "log_probs": True}
    prompts = [zoo.PROSE[:size] for size in range(8)]
    assert lm.model.why_uncached() == zoo.lm(name).model.why_uncached()
    for prompt, together in list(zip(prompts, lm.complete(prompts, 10, **options), strict=True))[::7]:
        alone = lm.complete(prompt, 10, **options)
        assert together.text == alone.text
        assert together.log_probs == pytest.approx(alone.log_probs, abs=1e-4)
        if not name.startswith("token"):
            scores = lm.log_probs(prompt + alone.text)[len(prompt) :]
            assert alone.log_probs == pytest.approx(scores.tolist(), abs=1e-4)


@pytest.mark.usefixtures("_all_layers")
@pytest.mark.parametrize(
    ("name", "head"),
    [("recall", "decoder.head"), ("byte_ngrams", "embedding.ids"), ("hnet_two_stages", "head")],
)
def test_loading_gives_the_same_model_and_never_reads_a_large_weight_whole(name, head, monkeypatch):
    zoo.lm(name).save("model")
    read, sizes = TensorFiles.read, {}

    def noting(files, name, rows=slice(None)):
        sizes.setdefault(name, []).append((part := read(files, name, rows)).numel())
        return part

    monkeypatch.setattr(TensorFiles, "read", noting)
    lm = blt.load("model", dtype="int8", device="auto")
    assert lm.log_probs(zoo.PROSE).equal(rounded(name).log_probs(zoo.PROSE))
    assert not any(each.training for each in lm.model.modules())
    assert max(sizes[f"model.{head}.weight"]) < 260 * 16 / 3


def test_by_default_large_layers_are_rounded_and_take_a_quarter_of_the_memory():
    sizes = {"latent": zoo.stack(width=256), "ngrams": replace(zoo.BLT.ngrams, rows=5000)}
    lm = blt.LanguageModel(initialised(replace(zoo.BLT, **sizes), 0), zoo.patcher("global"))
    before = sum(each.nbytes for each in lm.model.parameters())
    lm.to(dtype=torch.int8)
    assert all(isinstance(each, Int8Table) for each in lm.model.encoder.embedding.hash_tables)
    assert isinstance(lm.model.latent.transformer.layers[0].out, Int8Layer)
    assert not isinstance(lm.model.decoder.head, Int8Layer)
    assert sum(each.nbytes for each in lm.model.parameters()) < 0.35 * before


@pytest.mark.usefixtures("_all_layers")
def test_shared_and_hooked_layers_stay_as_they_are():
    lm = deepcopy(zoo.lm("byte_lm"))
    lm.model.head.weight, layer = lm.model.embedding.weight, lm.model.transformer.layers[0]
    layer.out.register_forward_hook(lambda *_: None)
    lm.to(dtype="int8")
    assert isinstance(layer.qkv, Int8Layer)
    assert not any(isinstance(each, Int8Layer) for each in (lm.model.head, lm.model.embedding, layer.out))


@pytest.mark.usefixtures("_all_layers")
def test_what_needs_the_exact_weights_is_refused():
    from blt.lightning import Module

    lm = rounded("space")
    for attempt, cause in (
        (lambda: lm.save("folder"), "cannot be saved"),
        (lambda: lm.to(dtype="bfloat16"), "stays as it is"),
        (lambda: Module(lm), "cannot be trained"),
        (lambda: zoo.lm("space").to(dtype="int4"), "float16, int8, not int4"),
    ):
        with pytest.raises(blt.BLTError, match=cause):
            attempt()
    assert lm.to("cpu").log_probs("ab").equal(rounded("space").log_probs("ab"))


@pytest.mark.gpu
@pytest.mark.usefixtures("_all_layers")
def test_it_is_for_a_cpu():
    zoo.lm("space").save("model")
    assert blt.load("model", dtype="int8", device="auto").model.device.type == "cpu"
    with pytest.raises(blt.BLTError, match="Add device=cpu"):
        blt.load("model", dtype="int8", device="cuda")
    with pytest.raises(blt.BLTError, match="on the CPU"):
        rounded("space").to("cuda")


@pytest.mark.usefixtures("_all_layers")
def test_the_commands_take_it(trained, capsys):
    commands.blt("generate", f"checkpoint={trained}", "dtype=int8", "prompt=def", "max_new_bytes=4", "seed=0")
    assert capsys.readouterr().out == blt.load(trained, dtype="int8").generate("def", 4, seed=0) + "\n"
    scores = []
    for dtype in ("float32", "int8"):
        commands.blt(
            "eval", f"checkpoint={trained}", f"dtype={dtype}", "max_bytes=2000", f"output={dtype}.json"
        )
        scores += [
            value for key, value in flatten(commands.read_json(f"{dtype}.json")) if key.endswith("bpb")
        ][:1]
    assert 0 < abs(scores[0] - scores[1]) < 0.01
    assert "Leave out dtype=int8" in commands.refusal(
        capsys, "export", f"checkpoint={trained}", "dtype=int8", "output=out"
    )


@pytest.mark.slow
@pytest.mark.usefixtures("_all_layers")
def test_a_traced_step_gives_the_same_text(monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    lm = rounded("space")
    engine = blt.Engine(lm, 2, compile=True)
    result = engine.submit("The", 12, seed=0)
    engine.run()
    assert result.text == lm.generate("The", 12, seed=0)
