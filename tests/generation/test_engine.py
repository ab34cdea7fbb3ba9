"""Requests that join, leave and wait, and steps on fixed shapes."""

from collections import Counter
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

import blt
from blt.generation import engine as engine_module
from blt.generation.decoding import FixedShapeRunner
from blt.models.build import initialised
from tests import zoo
from tests.commands import FIXTURES, read_json

RELEASED_SAMPLES = read_json(FIXTURES / "format-1" / "samples.json")
FREE = {"seed": 0, "allow_eos": False}
OPTIONS = (
    {"temperature": 0},
    {"seed": 1},
    {"seed": 2, "top_k": 3, "draft": 3},
    {"seed": 3, "top_p": 0.7, "temperature": 0.5, "stop": [b"a", b"e"]},
    {"seed": 4, "min_p": 0.2, "top_log_probs": 2},
    {"temperature": 0, "repetition_penalty": 3, "repetition_length": 2, "draft": 2, "allow_eos": False},
)
PROMPTS = (b"", "The fer", zoo.PROSE[:40], zoo.PROSE[:60])
# The step at which it joins, its prompt and options, its length, and after how many steps it is cancelled.
REQUESTS = st.lists(
    st.tuples(
        st.integers(0, 15),
        st.integers(0, len(PROMPTS) - 1),
        st.integers(0, len(OPTIONS) - 1),
        st.sampled_from([2, 12, 30]),
        st.none() | st.integers(0, 12),
    ),
    min_size=3,
    max_size=7,
)


@cache
def alone(name, prompt, options, size):
    return zoo.lm(name).complete(PROMPTS[prompt], size, **OPTIONS[options] | {"draft": 0})


def check_requests_are_as_alone(name, engine, requests):
    results, step = {}, 0
    while step <= 15 or engine.busy:
        for index, (joins, prompt, options, size, lasts) in enumerate(requests):
            if step == joins:
                results[index] = engine.submit(PROMPTS[prompt], size, **OPTIONS[options])
            if lasts is not None and step == joins + lasts:
                engine.cancel(results[index])
        engine.step()
        step += 1
    for index, (_, *request, _) in enumerate(requests):
        found, expected = results[index], alone(name, *request)
        size = found.new_bytes if found.finish_reason == "cancelled" else None
        assert found.sampled == expected.sampled[:size]
        assert found.log_probs == pytest.approx(expected.log_probs[:size], abs=1e-4)
        assert size is not None or (found.text, found.finish_reason) == (
            expected.text,
            expected.finish_reason,
        )


@pytest.mark.parametrize("name", zoo.partly_slow([*zoo.MODELS, "own_mixers"]))
@given(requests=REQUESTS, rows=st.integers(2, 6))
@settings(max_examples=4)
def test_a_request_gives_what_it_gives_alone_whatever_happens_around_it(name, requests, rows):
    check_requests_are_as_alone(name, blt.Engine(zoo.lm(name), rows), requests)


@pytest.fixture
def fixed_shapes(monkeypatch):
    """With nothing compiled."""
    monkeypatch.setattr(torch, "compile", lambda step, **_: step)


CROWD = [(3 * index, index % 4, index % 6, 30, 9 if index == 2 else None) for index in range(6)]


@pytest.mark.parametrize("name", zoo.partly_slow([*zoo.MODELS, "own_mixers"]))
def test_so_it_does_on_fixed_shapes(name, fixed_shapes):
    check_requests_are_as_alone(name, blt.Engine(zoo.lm(name), 4, compile=True), CROWD)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*zoo.MODELS, "own_mixers"])
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_so_it_does_on_a_gpu(name, cuda_graphs):
    lm = deepcopy(zoo.lm(name))
    lm = blt.LanguageModel(lm.model.cuda(), lm.patcher and lm.patcher.cuda())
    check_requests_are_as_alone(name, blt.Engine(lm, 4, cuda_graphs=cuda_graphs), CROWD)


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_a_compiled_step_gives_the_same_text(device):
    lm = deepcopy(zoo.lm("global"))
    engine = blt.Engine(
        blt.LanguageModel(lm.model.to(device), lm.patcher.to(device)),
        2,
        compile=True,
        cuda_graphs=device == "cuda",
    )
    check_requests_are_as_alone("global", engine, [(0, 3, 1, 30, None), (3, 1, 1, 30, None)])


@pytest.mark.parametrize("name", RELEASED_SAMPLES)
def test_old_seeds_give_their_old_text(name):
    """The file was written by release 0.1.0, for these models and calls."""
    for call in RELEASED_SAMPLES[name]:
        found = zoo.lm(name).generate([b"", zoo.PROSE[:70], "The fer", "The fer"], 30, **call["options"])
        assert [each.hex() if isinstance(each, bytes) else each for each in found] == call["texts"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "global",
        "newline_reset",
        "lookup",
        "cross_everywhere",
        "byte_lm",
        "byte_cnn",
        "megabyte",
        "token_lm",
        "own_mixers",
        "hnet_two_stages",
    ],
)
def test_the_step_traces_whole_and_nothing_new_is_compiled(name, monkeypatch):
    graphs = []

    def counting(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counting))
    torch._dynamo.reset()
    lm = zoo.lm(name)
    engine = blt.Engine(replace(lm, patch_size=1.0), 3, compile=True)
    first = engine.submit(b"The", 1020, top_p=0.9, **FREE)
    while first.new_bytes < 20:
        engine.step()
    compiled = len(graphs)
    assert compiled == (1 if name in ("byte_lm", "byte_cnn", "token_lm") else 2)
    engine.submit("Others come and go", 100, seed=1, top_k=4)
    engine.run()
    assert len(graphs) == compiled
    assert first.text == lm.generate(b"The", 1020, top_p=0.9, **FREE)


class Reads(TorchDispatchMode):
    """Operations whose result or its size the host would have to wait for."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += (
            bool({torch.Tag.data_dependent_output} & set(func.tags)) or func is torch.ops.aten.nonzero.default
        )
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "name", ["global", "newline_reset", "megabyte", "token_lm", "own_mixers", "hnet_two_stages"]
)
def test_the_host_reads_once_in_a_step(name, fixed_shapes, monkeypatch):
    engine, reads, results = blt.Engine(replace(zoo.lm(name), patch_size=1.0), 2, compile=True), Reads(), []
    run, read = FixedShapeRunner.__call__, engine_module.ArrayBackend.read

    def watched(*arguments):
        with reads:
            return run(*arguments)

    monkeypatch.setattr(FixedShapeRunner, "__call__", watched)
    monkeypatch.setattr(engine_module.ArrayBackend, "read", lambda *given: results.append(1) or read(*given))
    engine.submit(b"a", 400, top_p=0.9, top_log_probs=2, repetition_penalty=2, **FREE)
    for step in range(20):
        engine.step()
        assert (reads.count, len(results)) == (0, step + 1)


def test_a_latent_pass_serves_many_rows_and_no_row_starves():
    lm = blt.LanguageModel(zoo.lm("space").model, zoo.SpacePatcher(zoo.SpaceConfig(max_length=11)))
    engine = blt.Engine(lm, 32)
    results = [engine.submit(bytes([index]), 40, **FREE) for index in range(32)]
    engine.run()
    patches = sum(len(lm.patches(each.prompt + each.text)) for each in results)
    assert patches / engine.latent_passes > 16

    # One row has a patch at every byte, and the others none at all.
    lm = blt.LanguageModel(lm.model, zoo.AfterMarkedStart())
    engine = blt.Engine(lm, 32)
    needy, *_ = [engine.submit(prompt, 45, **FREE) for prompt in [b"!"] + [b"a"] * 31]
    steps = [needy in engine.step() for _ in range(40)]
    assert 2 <= sum(steps) <= 10
    assert "0" * (engine_module.LONGEST_WAIT + 1) not in "".join(str(int(each)) for each in steps)


def test_prompts_share_a_pass_and_equal_ones_are_read_once(monkeypatch):
    lm, sizes = zoo.lm("space"), []
    patch = lm.patcher.patch
    monkeypatch.setattr(
        lm.patcher, "patch", lambda batch: sizes.append(batch.segments.lengths) or patch(batch)
    )
    lm.generate([b"The ferry", b"left", b"The ferry", b"The ferry"], 5)
    assert sizes == [(10, 5)]


def test_the_latent_cache_is_sized_in_patches_and_grows_with_them():
    model = initialised(replace(zoo.BLT, context=512), 0)
    lm = blt.LanguageModel(model, zoo.patcher("byte"), patch_size=8)
    engine = blt.Engine(lm, 1)
    result = engine.submit(b"a", 200, **FREE)
    engine.step()
    assert {state.keys.shape[2] for state in engine._decoding.cache.latent_cache.states.values()} == {46}
    engine.run()
    assert result.text == replace(lm, patch_size=1).generate(b"a", 200, **FREE)


def test_memory_is_bounded_by_the_context():
    engine = blt.Engine(zoo.lm("global"), 1)
    engine.submit(zoo.PROSE * 50, 10**9, **FREE)
    for _ in range(100):
        engine.step()
    assert engine._decoding.cache.byte_states[0].shape[1] == zoo.CONTEXT + 1


@pytest.mark.parametrize("name", ["global", "token_lm"])
def test_a_result_says_why_it_ended_and_counts_its_bytes(name):
    lm = zoo.lm(name)
    whole = lm.complete(b"The", 20, **FREE)
    stopped = lm.complete(b"The", 20, stop=whole.text[7:9], **FREE)
    assert (whole.finish_reason, whole.prompt_bytes, whole.new_bytes) == ("length", 3, 20)
    assert (stopped.finish_reason, stopped.text, stopped.new_bytes) == ("stop", whole.text[:7], 9)
    ended = lm.complete([b""] * 20, 200, seed=0, log_probs=True)
    assert Counter(each.finish_reason for each in ended).keys() == {"eos", "length"}
    assert all(len(each.log_probs) == each.new_bytes + (each.finish_reason == "eos") for each in ended)


def test_log_probabilities_are_the_models_own():
    lm = zoo.lm("global")
    result = lm.complete(b"The", 60, temperature=0.3, top_k=3, top_log_probs=5, **FREE)
    assert result.log_probs == pytest.approx(lm.log_probs(b"The" + result.text)[3:].tolist(), abs=1e-4)
    likeliest = lm.model(lm.prepare(zoo.packed(b"The")))[-1].log_softmax(-1).topk(5)
    expected = {
        bytes([each - 4]): value
        for each, value in zip(likeliest.indices.tolist(), likeliest.values.tolist(), strict=True)
    }
    assert result.top_log_probs[0] == pytest.approx(expected, abs=1e-4)


def test_a_repetition_penalty_breaks_a_loop():
    def runs(**options):
        text = zoo.lm("byte_cnn").generate(b"a", 45, temperature=0, allow_eos=False, **options)
        return len({text[start : start + 4] for start in range(42)})

    assert runs() < 42 == runs(repetition_penalty=100)


def test_an_error_ends_the_running_requests_and_the_engine_goes_on():
    lm = deepcopy(zoo.lm("space"))
    engine, weight = blt.Engine(lm, 1), lm.model.decoder.norm.weight.data
    first, second = (engine.submit(b"a", 9, **FREE) for _ in range(2))
    weight[0] = torch.nan
    with pytest.raises(blt.BLTError, match="NaN"):
        engine.step()
    weight[0] = 1
    engine.run()
    assert (first.finish_reason, second.text) == ("error", lm.generate(b"a", 9, **FREE))
