from collections import Counter
from copy import deepcopy

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blt import BLTError, Completion, Engine, LanguageModel
from blt.batch import EOS
from blt.generation.sampling import BYTES, CHARACTER_BOUNDARY, TRANSITIONS, Sampler, SamplerFeatures, Sampling
from blt.nn.cache import ArrayBackend
from blt.nn.numpy_twins import NumpyBackend
from tests import zoo

CPU = torch.device("cpu")


def check_cache_against_full_pass(lm, prompt_lengths, steps):
    prompts = [zoo.PROSE[3 * row : 3 * row + length] for row, length in enumerate(prompt_lengths)]
    for result in lm.complete(prompts, steps, seed=0, allow_eos=False, log_probs=True):
        expected = lm.log_probs(result.prompt + result.text)[-steps:]
        torch.testing.assert_close(torch.tensor(result.log_probs), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", zoo.partly_slow(zoo.BYTE_MODELS))
@pytest.mark.parametrize("prompt_lengths", [[5], [0, 4, 5, 47, 48, 100]])
def test_cached_steps_equal_the_full_pass_well_past_the_context(name, prompt_lengths, library):
    check_cache_against_full_pass(zoo.lm(name), prompt_lengths, 75)


@pytest.mark.gpu
@pytest.mark.parametrize("name", zoo.BYTE_MODELS)
def test_the_cache_is_right_on_a_gpu(name):
    lm = deepcopy(zoo.lm(name))
    lm = LanguageModel(lm.model.cuda(), lm.patcher and lm.patcher.cuda())
    check_cache_against_full_pass(lm, [0, 5, 100], 50)
    assert lm.generate(b"The", 30, temperature=0, draft=3) == lm.generate(b"The", 30, temperature=0)
    lm.model.bfloat16()
    assert [len(each) for each in lm.generate([b"a", zoo.PROSE], 30, allow_eos=False)] == [30, 30]


@pytest.mark.parametrize(
    ("name", "is_known"),
    [
        ("global", True),
        ("no_cross", True),
        ("token_lm", True),
        ("convolution", True),
        ("byte_ngrams", True),
        ("megabyte", False),
        ("mamba", False),
    ],
)
def test_numpy_steps_what_it_knows_and_declines_the_rest(name, is_known):
    steps = Engine(zoo.lm(name), 1)
    steps.submit(b"a")
    steps.step()
    assert (steps._decoding.xp is np) == is_known


def test_the_latent_transformer_runs_once_per_patch(library, monkeypatch):
    lm, calls = zoo.lm("global"), []
    monkeypatch.setattr(lm.model.latent, "project", lambda x: calls.append(x) or x)
    patches = lm.patches(lm.generate(b"", 40, seed=0, allow_eos=False))
    assert len(calls) == len(patches) < 30


@pytest.mark.parametrize("name", ["global", "accumulated", "space", "byte_lm", "megabyte", "token_lm"])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"seed": 3, "stop": [b"a", b"e", "ª"]}])
def test_a_batched_prompt_gives_what_it_gives_alone(name, options):
    lm, prompts = zoo.lm(name), [b"", "The fer", zoo.PROSE[:60], "x", b"\xff"]
    assert lm.generate(prompts, 40, **options) == [lm.generate(prompt, 40, **options) for prompt in prompts]


def test_equal_prompts_give_equal_greedy_outputs_and_different_samples():
    lm = zoo.lm("global")
    assert len(set(lm.generate([b"The"] * 10, 20, temperature=0))) == 1
    assert len(set(lm.generate([b"The"] * 10, 20, seed=0))) == 10


@pytest.mark.parametrize(
    "name", [*zoo.PATCHERS, *zoo.OTHERS, "cross_everywhere", "no_cross", "byte_lm", "byte_cnn", "megabyte"]
)
@pytest.mark.parametrize("options", [{"temperature": 0, "allow_eos": False}, {"seed": 1, "top_k": 2}])
def test_speculative_decoding_changes_no_output(name, options):
    lm = zoo.lm(name)
    assert lm.generate(zoo.PROSE[:20], 60, draft=4, **options) == lm.generate(zoo.PROSE[:20], 60, **options)


def test_greedy_tokens_are_the_likeliest_of_a_full_pass():
    lm, prompt = zoo.lm("token_lm"), zoo.PROSE[:14]
    ids, expected = [1, *lm.patcher.encode(prompt)], b""
    while len(expected) < 20:
        logits = lm.model(zoo.Batch.of_inputs([ids]))[-1]
        ids.append(4 + int(logits[4:].argmax()))
        expected += lm.patcher.spellings[ids[-1]]
    assert lm.generate(prompt, 20, temperature=0, allow_eos=False) == expected[:20]


@pytest.mark.parametrize("name", ["space", "token_lm"])
def test_text_is_valid_and_streams_in_whole_characters_while_bytes_are_free(name):
    lm, options = zoo.lm(name), {"max_new_bytes": 200, "seed": 0, "allow_eos": False}
    text = lm.generate("a", **options)
    assert 197 <= len(text.encode()) <= 200
    assert len(text) < 190
    assert "".join(lm.stream("a", **options)) == text
    with pytest.raises(UnicodeDecodeError):
        lm.generate(b"a", **options).decode()


@given(
    st.lists(st.sampled_from(b"a\x80\x8f\x90\x9f\xa0\xbf\xc1\xc2\xe0\xed\xef\xf0\xf4\xf5"), max_size=4).map(
        bytes
    )
    | st.text().map(str.encode)
)
@settings(max_examples=500)
def test_the_constraint_accepts_exactly_what_python_decodes(data):
    state = CHARACTER_BOUNDARY
    accepted = all((state := TRANSITIONS[state][each]) >= 0 for each in data) and state == CHARACTER_BOUNDARY
    assert accepted == (data.decode(errors="ignore").encode() == data)


def test_ids_that_are_not_bytes_are_never_sampled_and_eos_stops():
    lm = deepcopy(zoo.lm("byte_lm"))
    # One large coordinate dominates every state, so the head's first column sets the logits.
    lm.model.embedding.weight.data[:, 0] = 1000
    lm.model.head.weight.data[:4, 0] = torch.tensor([99, 99, 50, 99])
    assert lm.model(zoo.packed(b"a"))[-1].topk(4).indices[-1] == EOS
    assert lm.generate(b"a", 9) == b""
    assert len(lm.generate(b"a", 9, allow_eos=False)) == 9


def test_a_stop_string_is_never_shown_even_in_part():
    output, shown = Completion("", Sampling(stop=(b"END",))), []
    for each in "aENxEND":
        output.add(each.encode())
        shown.append(output.take())
    assert shown == ["a", "", "", "ENx", "", "", ""]
    assert output.done


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.2, 0.5, 0.3]),
        ({"top_k": 2}, [0, 0.625, 0.375]),
        ({"top_p": 0.6}, [0, 0.625, 0.375]),
        ({"top_p": 0.4}, [0, 1, 0]),
        ({"min_p": 0.5}, [0, 0.625, 0.375]),
        ({"min_p": 0.5, "temperature": 0.5}, [0, 1, 0]),
        ({"repetition_penalty": 2, "repetition_length": 1}, [0.2 / 0.75, 0.25 / 0.75, 0.3 / 0.75]),
        ({"repetition_penalty": 2, "repetition_length": 2}, [0.2 / 0.75, 0.25 / 0.75, 0.3 / 0.75]),
        ({"repetition_penalty": 2, "repetition_length": 3}, [0.2, 0.5, 0.3]),
        ({"temperature": 0.5}, [4 / 38, 25 / 38, 9 / 38]),
    ],
)
@pytest.mark.parametrize("arrays", [NumpyBackend(CPU), ArrayBackend(CPU)], ids=["numpy", "torch"])
def test_sampling_follows_the_distribution(options, expected, arrays):
    """Of the ids 4, 5 and 6, after 9, 5, 5."""
    sampling, logits = Sampling(**options), np.full((1000, 260), -999, np.float32)
    logits[:, 4:7] = np.log([0.2, 0.5, 0.3])
    numbers = np.array([(0, (index + 0.5) / 1000, *sampling.numbers) for index in range(1000)]).T
    factors = sampling.repetition_factors([9, 5, 5], BYTES)
    inputs = map(arrays.of, (logits, numbers, np.stack([0 * factors, factors])))
    counts = Counter(Sampler(BYTES, arrays)(*inputs, SamplerFeatures(True, True, True))[0].tolist())
    assert [counts[index] / 1000 for index in (4, 5, 6)] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"top_k": 0},
        {"top_p": 2},
        {"stop": [""]},
        {"top_q": 1},
        {"min_p": 2},
        {"repetition_penalty": 0},
        {"log_probs": True},
    ],
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(BLTError, match=next(iter(options))):
        zoo.lm("space").generate("a", **options)


def test_nothing_asked_gives_nothing():
    assert zoo.lm("space").generate("a", 0) == ""
    assert zoo.lm("space").generate([]) == []
