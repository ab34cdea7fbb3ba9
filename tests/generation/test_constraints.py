"""Patterns, choices, schemas, biases and processors."""

import json
import re
from unittest import mock

import pydantic
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import blt
from tests import commands, llamas, zoo
from tests.test_conversion import SMALL

ATOMS = st.sampled_from(
    [
        "a",
        "é",
        "字",
        "😀",
        "/",
        '"',
        r"\.",
        r"\d",
        r"\w",
        r"\s",
        r"\S",
        ".",
        "[ACGT]",
        "[α-ω]",
        r"[^a\n]",
        " the",
    ]
)
PATTERNS = st.recursive(
    ATOMS,
    lambda inner: st.one_of(
        st.lists(inner, min_size=2, max_size=4).map("".join),
        st.lists(inner, min_size=2, max_size=3).map(lambda each: f"(?:{'|'.join(each)})"),
        st.builds("(?:{}){}".format, inner, st.sampled_from(["?", "*", "+", "{2}", "{1,3}"])),
    ),
    max_leaves=8,
)
WORDS = st.text('ab é字😀"\\\n\x7f', max_size=4)
SCHEMAS = st.recursive(
    st.one_of(
        st.sampled_from([{"type": "null"}, {"type": "boolean"}, {"type": "string", "maxLength": 3}]),
        st.builds(
            lambda low: {"type": "integer", "minimum": low, "maximum": low + 300}, st.integers(-500, 500)
        ),
        st.builds(lambda each: {"enum": each}, st.lists(WORDS, min_size=1, max_size=3, unique=True)),
        st.just({"type": "string", "pattern": "^[α-ω]{2}$"}),
    ),
    lambda inner: st.one_of(
        st.builds(lambda each: {"type": "array", "items": each, "minItems": 1, "maxItems": 2}, inner),
        st.builds(lambda each: {"anyOf": each}, st.lists(inner, min_size=2, max_size=2)),
        st.builds(
            lambda each: {
                "type": "object",
                "properties": each,
                "required": [*each][:2],
                "additionalProperties": False,
            },
            st.dictionaries(WORDS, inner, max_size=3),
        ),
    ),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    root = tmp_path_factory.mktemp("constrained")
    llamas.saved("mistral", root / "llama")
    llamas.saved("smollm2", root / "teacher")  # It lacks some bytes, and a converted model does not.
    commands.blt("convert", f"checkpoint={root / 'teacher'}", f"output={root / 'bytes'}", *SMALL)
    return [zoo.lm("global"), zoo.lm("token_lm"), blt.load(root / "llama"), blt.load(root / "bytes")]


def finished(lm, size, **constraint):
    """The texts that ended by themselves, of two that ran beside a free request, which must not notice them."""
    engine = blt.Engine(lm, rows=3)
    held = [
        engine.submit("x = ", size, seed=0, **constraint),
        engine.submit(b"", size, seed=1, top_k=20, draft=2, **constraint),
    ]
    free = engine.submit("def ", 8, seed=0)
    engine.run()
    assert free.text == lm.generate("def ", 8, seed=0)
    return [bytes(each.sampled).decode() for each in held if each.finish_reason != "length"]


@settings(max_examples=12)
@given(PATTERNS)
def test_every_finished_text_matches_its_pattern(models, pattern):
    for lm in models:
        texts = finished(lm, 400 if not re.search(r"[*+]", pattern) else 24, regex=pattern)
        assert len(texts) == 2 or re.search(r"[*+]", pattern)
        assert all(re.fullmatch(pattern, each, re.ASCII) for each in texts)


@settings(max_examples=10)
@given(SCHEMAS)
@pytest.mark.slow
def test_every_text_is_valid_under_its_schema(models, schema):
    import jsonschema  # Here, since `make gpu` imports this file without it.

    for lm in models:
        texts = finished(lm, 1000, json_schema=schema)
        assert len(texts) == 2
        for each in texts:
            jsonschema.validate(json.loads(each), schema)


@settings(max_examples=5)
@given(st.lists(WORDS, min_size=1, max_size=4))
def test_a_text_is_one_of_its_choices(models, choices):
    for lm in models:
        texts = finished(lm, 20, choices=choices)
        assert len(texts) == 2
        assert {*texts} <= {*choices}


def test_a_constraint_only_takes_away_and_holds_past_the_context(library):
    lm = zoo.lm("global")
    assert lm.generate("a", 30, seed=0, regex="(?s).*") == lm.generate("a", 30, seed=0)
    assert re.fullmatch("[ACGT]{130}", lm.generate("", 130, regex="[ACGT]+", allow_eos=False))
    result = lm.complete("", 3, regex="abc", allow_eos=False, log_probs=True)
    assert (result.text, result.finish_reason) == ("abc", "stop")
    torch.testing.assert_close(torch.tensor(result.log_probs), lm.log_probs("abc"), atol=1e-4, rtol=0)


def test_a_text_that_the_length_cuts_short_of_its_constraint_is_refused():
    lm = zoo.lm("global")
    assert lm.generate("", 4, regex="a+", allow_eos=False) == "aaaa"
    assert lm.generate("", 0, regex="a*") == ""
    for size in (0, 2):
        for call in (lm.generate, lambda *arguments, **options: list(lm.stream(*arguments, **options))):
            with pytest.raises(blt.BLTError, match="Raise max_new_bytes"):
                call("", size, regex="abc")
    kept = lm.complete("", 2, regex="abc")
    assert (kept.text, kept.finish_reason) == ("ab", "length")


@settings(max_examples=8)
@given(st.sampled_from(["[a-z ]+", "[éß]+", "(?s).*", "(ab)+", "[a-z]+é"]), st.integers(1, 9))
def test_a_text_at_the_length_limit_is_refused_just_if_it_does_not_match(models, pattern, size):
    for lm in models:
        result = lm.complete("a", size, regex=pattern, allow_eos=False, seed=size)
        assert result.is_unmet == (not re.fullmatch(pattern, result.text))


def test_a_class_of_pydantic_is_a_schema():
    class Answer(pydantic.BaseModel, extra="forbid"):
        sure: bool

    assert Answer.model_validate_json(zoo.lm("global").generate("", json_schema=Answer))


CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)} | {"3000": {}},
}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "a?" * 60_000}, "too complex"),  # Takes minutes to compile.
        ({"json_schema": CHAIN}, "too deeply nested"),  # Overflows the stack.
        ({"regex": "a?" * 500}, "too many expressions"),
        ({"regex": "a" * 200_000}, "at most 131,072"),
        ({"regex": "(a"}, "unclosed group"),
        ({"regex": r"(a)\1"}, "backreferences"),
        ({"regex": r"a[^\s\S]"}, "no text"),
        ({"regex": "a\\"}, "backslash"),
        ({"regex": "\ud800"}, "(?i)utf-8|unicode"),
        ({"choices": []}, "empty"),
        ({"choices": "ab"}, "choices"),
        ({"json_schema": "{"}, "not a JSON schema"),
        ({"json_schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"regex": "a", "choices": ["a"]}, "only one"),
        ({"choices": ["a"], "stop": "."}, "stop string"),
        ({"logit_bias": {260: 1}}, "logit_bias"),
        ({"logit_bias": {5: float("nan")}}, "logit_bias"),
        ({"suffix": "end"}, "fill_in_the_middle"),
        ({"logits_processor": lambda text, logits: logits[:5]}, "260 logits"),
        ({"logits_processor": lambda text, logits: logits - torch.inf}, "rule out every id"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_what_cannot_be_done_is_refused(options, cause):
    with pytest.raises(blt.BLTError, match=cause):
        zoo.lm("global").generate("a", 4, **options)


def counting(text, logits):
    return torch.where(torch.arange(len(logits)) == ord("0") + len(text) + 4, logits, -torch.inf)


@pytest.mark.parametrize("cached", [True, False])
def test_a_processor_sees_the_text_and_the_logits_and_a_failing_one_ends_alone(library, cached):
    lm, seen = zoo.lm("global"), []

    def watch(text, logits):
        seen.append(logits.log_softmax(-1))
        return logits

    with mock.patch.object(blt.LanguageModel, "generates_with_cache", return_value=cached):
        engine = blt.Engine(lm)
    digits = engine.submit("", 6, logits_processor=counting, repetition_penalty=1.3)
    watched = engine.submit(b"abc", 6, seed=0, allow_eos=False, logits_processor=watch)
    held = engine.submit("", 6, regex="[xy]{6}")
    engine.step()
    engine.step()
    broken = engine.submit("", 6, logits_processor=lambda text, logits: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        engine.run()
    engine.run()
    assert (digits.text, broken.finish_reason) == ("012345", "error")
    assert re.fullmatch("[xy]{6}", held.text)
    assert watched.text == lm.generate(b"abc", 6, seed=0, allow_eos=False)
    assert abs(seen[0][watched.text[0] + 4] - lm.log_probs(b"abc" + watched.text)[3]) < 1e-4


def test_a_bias_is_of_bytes_for_every_model(models):
    for lm in models:
        text = lm.generate(
            "def ",
            60,
            seed=0,
            allow_eos=False,
            logit_bias={ord(each) + 4: -100 for each in "aeiou t"},
            draft=2,
        )
        assert len(text) > 10
        assert not re.search("[aeiou t]", text)
        assert lm.complete("def ", 9, logit_bias={2: 100}).finish_reason == "eos"


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_on_a_gpu(cuda_graphs, tmp_path):
    zoo.lm("global").save(tmp_path / "model")
    engine = blt.Engine(blt.load(tmp_path / "model", device="cuda"), 4, cuda_graphs=cuda_graphs)
    held, digits = engine.submit("a", 20, regex="[é字]{4}"), engine.submit("", 6, logits_processor=counting)
    engine.run()
    assert re.fullmatch("[é字]{4}", held.text)
    assert digits.text == "012345"


def test_the_command_takes_them_as_typed(trained, capsys):
    for key in (r"regex=\[x,\]{2}", 'json_schema={"const": [1, "a"]}', "choices=[007]"):
        commands.blt("generate", f"checkpoint={trained}", "prompt=a", key)
    assert capsys.readouterr().out == '[x,]]\n[1, "a"]\n007\n'
