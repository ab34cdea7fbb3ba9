"""No request changes or ends another, and the cache follows the rows in use."""

from copy import deepcopy
from dataclasses import fields, replace
from operator import or_

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import blt
from blt.generation.sampling import Sampling
from blt.models.base import Provenance
from tests import zoo

OPTIONS = {
    "max_new_bytes": st.integers(0, 16),
    "temperature": st.sampled_from([0, 0, 1e-300, 0.3, 1, 1e300]),
    "top_k": st.sampled_from([None, 1, 3, 40, 10**30]),
    "top_p": st.sampled_from([None, 1e-300, 0.5, 1]),
    "seed": st.integers(0, 9),
    "stop": st.sampled_from([(), "a", ["é", "b"]]),
    "allow_eos": st.booleans(),
    "draft": st.sampled_from([0, 3]),
    "min_p": st.sampled_from([0, 0.2, 1]),
    "repetition_penalty": st.sampled_from([1, 0.01, 100]),
    "repetition_length": st.sampled_from([None, 1, 256]),
    "top_log_probs": st.sampled_from([0, 2, 20]),
    "logit_bias": st.sampled_from([None, None, {2: -100, 101: 3}]),
    "logits_processor": st.sampled_from([None, None, lambda text, logits: logits.roll(len(text))]),
    "suffix": st.sampled_from([None, "end"]),
}
# A request takes one of these, in the place of its stop strings.
CONSTRAINTS = {"regex": "[a-c字]{2,}", "choices": ["yes", "né"], "json_schema": {"type": "boolean"}}
HELD = st.sampled_from([{}] * 3 + [{key: value, "stop": ()} for key, value in CONSTRAINTS.items()])
REQUESTS = st.tuples(
    st.sampled_from(["", "The fer", "字", b"\xff"]),
    st.builds(or_, st.fixed_dictionaries(OPTIONS), HELD),
    st.integers(0, 3),
)
GREEDY, SAMPLED = (
    {"max_new_bytes": 9, "seed": 0} | each for each in ({"temperature": 0, "top_k": 40}, {"top_p": 0.9})
)


def test_every_option_is_drawn():
    assert OPTIONS.keys() | CONSTRAINTS.keys() == {each.name for each in fields(Sampling)} | {"top_log_probs"}


@pytest.mark.parametrize("name", ["space", "token_lm", pytest.param("own_mixers", marks=pytest.mark.slow)])
@settings(max_examples=40)
@given(st.lists(REQUESTS, min_size=2, max_size=5))
@example([("a", GREEDY, 0), ("b", SAMPLED, 0)])
def test_each_request_gives_what_it_gives_alone(name, requests):
    lm = deepcopy(zoo.lm(name))
    lm.model.config = replace(lm.model.config, provenance=Provenance(fills_in_the_middle=True))
    engine, together = blt.Engine(lm, 4), []
    for prompt, options, steps_before in requests:
        for _ in range(steps_before):
            engine.step()
        together.append(engine.submit(prompt, **options))
    engine.run()
    for result, (prompt, options, _) in zip(together, requests, strict=True):
        alone = lm.complete(prompt, **options)
        assert (result.sampled, result.finish_reason) == (alone.sampled, alone.finish_reason)
        assert result.log_probs == pytest.approx(alone.log_probs, abs=1e-4)
        assert [*map(len, result.top_log_probs)] == [*map(len, alone.top_log_probs)]


def test_a_request_that_fails_ends_alone():
    lm = deepcopy(zoo.lm("space"))
    lm.model.encoder.embedding.ids.weight.data[0xFF + 4] = torch.nan
    engine = blt.Engine(lm, 4)
    good = engine.submit("The ", 20, seed=0, allow_eos=False)
    for _ in range(5):
        engine.step()
    bad = engine.submit(b"\xff", 20)
    with pytest.raises(blt.BLTError, match="NaN"):
        engine.run()
    engine.run()
    assert (bad.finish_reason, good.text) == ("error", lm.generate("The ", 20, seed=0, allow_eos=False))


def test_the_cache_has_room_for_the_rows_in_use_and_none_when_idle(monkeypatch):
    lm, rooms = zoo.lm("byte_lm"), []
    new_cache = type(lm.model).new_cache
    monkeypatch.setattr(
        lm.model, "new_cache", lambda room: rooms.append(room.rows) or new_cache(lm.model, room)
    )
    engine = blt.Engine(lm, 10**7)
    for count in (1, 5, 1):
        for _ in range(count):
            engine.submit("a", 4)
        engine.run()
    assert rooms == [1, 8, 1]


@pytest.mark.parametrize(
    "mistake",
    [
        lambda lm: blt.Engine(lm, 10**7, compile=True),
        lambda lm: blt.Engine(lm, 2.5),
        lambda lm: lm.score([blt.Document(b"abc", 5)]),
        lambda lm: lm.score([blt.Document(b"abc", -1)]),
        lambda lm: lm.score(["abc"]),
        lambda lm: lm.score(blt.Document(b"abc")),
        lambda lm: lm.generate("\ud800"),
        lambda lm: lm.generate(None),
        lambda lm: lm.generate("a", stop=5),
        lambda lm: lm.generate("a", batch_size="many"),
        lambda lm: lm.log_probs(["a", None]),
        lambda lm: lm.patches("\ud800"),
        lambda lm: lm.with_threshold("high"),
        lambda _: blt.train({"model": "blt_tiny"}),
        lambda _: blt.build(["model=blt_tiny"]),
        lambda _: blt.load(None),
    ],
)
def test_a_mistake_in_python_is_our_own_error(mistake):
    with pytest.raises(blt.BLTError):
        mistake(zoo.lm("global"))
