import pytest
import torch
from hypothesis import example, given, settings

import blt
from tests import zoo
from tests.inference.test_scoring import texts

NAMES = [
    "global",
    "space",
    "cross_everywhere",
    "byte_lm",
    "byte_cnn",
    "megabyte",
    "token_lm",
    "hnet",
    "hnet_two_stages",
]


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=6)
@given(texts)
@example(b"")
@example(zoo.PROSE[:48])
@example(zoo.PROSE[:72])
def test_there_is_a_state_for_each_byte_and_each_patch(name, text):
    lm = zoo.lm(name)
    states = lm.states(text)
    assert len(states.bytes) == len(text)
    assert len(states.patches) == len(lm.patches(text)) if zoo.has_patches(name) else states.patches is None
    if name != "token_lm":
        torch.testing.assert_close(
            lm.states(text + b"more").bytes[: len(text)], states.bytes, atol=1e-5, rtol=0
        )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("length", [1, 20, 48, 100])
def test_the_last_byte_counts(name, length):
    lm, one, other = zoo.lm(name), zoo.PROSE[: length - 1] + b"x", zoo.PROSE[: length - 1] + b"y"
    embedded = lm.embed([one, other, b""])
    assert not torch.allclose(embedded[0], embedded[1], atol=1e-5)
    assert not embedded[2].any()
    torch.testing.assert_close(embedded[0], lm.embed(one), atol=1e-5, rtol=0)
    torch.testing.assert_close(embedded[0], lm.states(one).bytes.mean(0), atol=1e-5, rtol=0)
    if zoo.has_patches(name):
        assert not torch.allclose(lm.states(one).patches[-1], lm.states(other).patches[-1], atol=1e-5)


def test_a_bytes_state_predicts_the_next_byte():
    lm, text = zoo.lm("global"), zoo.PROSE[:110]
    log_probs = lm.model.decoder.head(lm.states(text).bytes).log_softmax(1)
    expected = log_probs[torch.arange(109), torch.tensor(list(text[1:])) + 4]
    torch.testing.assert_close(lm.log_probs(text)[1:], expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", NAMES)
def test_the_loss_is_the_mean_over_all_bytes_and_has_gradients(name):
    lm, both = zoo.lm(name), ["some text", zoo.PROSE[:100], ""]
    loss, log_probs = lm.loss(both), lm.log_probs(both)
    assert [len(each) for each in log_probs] == [9, 100, 0]
    assert loss.item() == pytest.approx(-torch.cat(log_probs).mean().item(), abs=1e-5)
    assert all(grad.any() for grad in torch.autograd.grad(loss, list(lm.model.parameters())))


def test_no_text_has_no_loss():
    assert zoo.lm("space").log_probs([]) == []
    with pytest.raises(blt.BLTError, match="at least one byte"):
        zoo.lm("space").loss([""])
