import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from blt import Mixer
from blt.batch import Batch, Segment
from blt.documents import Document
from tests import zoo

texts = st.binary(max_size=130) | st.builds(
    lambda a, n: zoo.PROSE[a : a + n], st.integers(0, 99), st.integers(0, 130)
)


@pytest.mark.parametrize("name", zoo.BYTE_MODELS)
@settings(max_examples=6)
@given(texts, texts, texts)
def test_later_bytes_change_no_earlier_prediction_or_boundary(name, prefix, one, other):
    lm = zoo.lm(name)
    expected = lm.log_probs(prefix)
    for rest in (one, other):
        torch.testing.assert_close(lm.log_probs(prefix + rest)[: len(prefix)], expected, atol=1e-5, rtol=0)
        if zoo.has_patches(name) and prefix:
            *finished, last = lm.patches(prefix)
            longer = lm.patches(prefix + rest)
            assert longer[: len(finished)] == finished
            assert longer[len(finished)].startswith(last)


@pytest.mark.parametrize("name", [*zoo.PATCHERS, *zoo.OTHERS, "byte_lm", "byte_cnn", "megabyte"])
def test_the_probabilities_of_all_next_bytes_sum_to_at_most_one(name):
    for prefix in (zoo.PROSE[:9], zoo.PROSE[:10]):
        scores = zoo.lm(name).score([Document(prefix + bytes([byte]), len(prefix)) for byte in range(256)])
        assert 0.8 < sum(values.exp().item() for values, _ in scores) <= 1


@pytest.mark.parametrize("name", zoo.MODELS)
@settings(max_examples=4)
@given(st.lists(texts, min_size=2, max_size=4))
@example([b"", b"a", b"ab", bytes(range(256)), b"\xff\xfe\x80"])
def test_a_packed_document_scores_as_it_does_alone(name, documents):
    lm = zoo.lm(name)
    for data, (values, _) in zip(documents, lm.score([Document(data) for data in documents]), strict=True):
        assert values.shape == (len(data),)
        assert values.isfinite().all()
        torch.testing.assert_close(values, lm.log_probs(data), atol=1e-4, rtol=0)
        if zoo.has_patches(name):
            assert b"".join(lm.patches(data)) == data
            assert all(lm.patches(data))


def test_past_the_context_a_position_belongs_to_the_first_window_that_holds_it():
    lm, data = zoo.lm("global"), zoo.PROSE[:110]
    expected = []
    for start, first in ((0, 0), (24, 24), (48, 24), (72, 24)):
        batch = lm.prepare(Batch.pack([Segment.of(data, start, min(start + 48, 110))]))
        expected.append(-lm.model.losses(batch)[first:].detach())
    torch.testing.assert_close(lm.log_probs(data), torch.cat(expected))


def test_a_token_puts_its_value_on_its_last_byte():
    lm = zoo.lm("token_lm")
    tokens, values = lm.patches(zoo.PROSE[:40]), lm.log_probs(zoo.PROSE[:40])
    assert max(map(len, tokens)) > 2
    for part in values.split([len(token) for token in tokens]):
        assert part[-1] < 0
        assert not part[:-1].any()


def test_text_and_its_bytes_are_the_same_input():
    assert zoo.lm("global").log_probs("字é").equal(zoo.lm("global").log_probs("字é".encode()))
    with pytest.raises(ValueError, match="str or bytes"):
        zoo.lm("global").log_probs(7)


def test_a_lower_threshold_gives_more_patches():
    lm = zoo.lm("global")
    assert len(lm.with_threshold(1.0).patches(zoo.PROSE)) > len(lm.patches(zoo.PROSE))
    with pytest.raises(ValueError, match="no threshold"):
        zoo.lm("space").with_threshold(1.0)


@pytest.mark.parametrize("name", [*zoo.MODELS, "own_mixers"])
@settings(max_examples=5)
@given(
    st.integers(0, 70), st.lists(st.tuples(st.integers(0, 9), st.binary(max_size=30)), min_size=2, max_size=5)
)
@example(30, [(0, b"ab"), (0, b"ab"), (0, b""), (0, b"abc de"), (4, b"x")])
def test_choices_score_together_as_they_do_alone(name, shared, choices):
    lm = zoo.lm(name)
    documents = [Document(zoo.PROSE[: shared + more] + rest, shared + more) for more, rest in choices]
    for document, (values, is_greedy) in zip(documents, lm.score(documents), strict=True):
        ((expected, is_greedy_alone),) = lm.score([document])
        torch.testing.assert_close(values, expected, atol=1e-4, rtol=0)
        assert is_greedy == is_greedy_alone


@pytest.mark.parametrize("name", ["global", "space", "byte_lm", "token_lm"])
def test_choices_share_the_pass_over_their_context(name, monkeypatch):
    lm, sizes, add = zoo.lm(name), [], Mixer.add_and_feed_forward
    monkeypatch.setattr(
        Mixer, "add_and_feed_forward", lambda *given: sizes.append(len(given[1])) or add(*given)
    )
    documents = [Document(zoo.PROSE[:44] + rest, 44) for rest in (b"a", b"b", b"c", b"d")]
    lm.score(documents[:1])
    alone = sum(sizes)
    lm.score(documents)
    assert sum(sizes) - alone < 1.6 * alone
