from copy import deepcopy
from itertools import accumulate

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


@pytest.mark.parametrize("name", ["global", "token_lm", "hnet"])
def test_states_have_gradients_on_request(name):
    lm, texts = deepcopy(zoo.lm(name)), [zoo.PROSE[:70], b"", b"short"]
    plain, live = lm.states(texts), lm.states(texts, grad=True)
    torch.testing.assert_close(live, plain)
    torch.testing.assert_close(plain[2], lm.states(b"short"))
    assert not lm.embed(texts).requires_grad
    lm.embed(texts, grad=True).square().sum().backward()
    assert next(lm.model.parameters()).grad.any()


def test_entropies_are_those_that_cut_the_patches():
    lm = zoo.lm("global")
    entropies, (empty, again) = lm.entropies(zoo.PROSE), lm.entropies([b"", zoo.PROSE])
    starts = [0, *accumulate(map(len, lm.patches(zoo.PROSE)))][:-1]
    # A window's first position ends a patch too, but only the text's own first is scored.
    assert [0, *(1 + (entropies[1:] > lm.patcher.config.threshold).nonzero()[:, 0]).tolist()] == starts
    assert (len(entropies), len(empty)) == (len(zoo.PROSE), 0)
    torch.testing.assert_close(again, entropies)


@pytest.mark.parametrize("name", ["space", "byte_lm", "hnet"])
def test_without_an_entropy_model_they_are_the_models_own(name):
    lm, text = zoo.lm(name), zoo.PROSE[:40]
    logits = lm.model.run(lm.prepare(blt.Batch.of_texts([text]))).logits[:-1]
    torch.testing.assert_close(lm.entropies(text), torch.distributions.Categorical(logits=logits).entropy())
    with pytest.raises(blt.BLTError, match="token"):
        zoo.lm("token_lm").entropies(text)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_to_moves_the_patcher_too_and_leaves_it_in_fp32(device):
    lm = deepcopy(zoo.lm("global"))
    assert lm.to(device).to(torch.bfloat16) is lm
    model, patcher = (next(each.parameters()) for each in (lm.model, lm.patcher))
    assert (model.device.type, patcher.device.type) == (device, device)
    assert (model.dtype, patcher.dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close(
        lm.log_probs(zoo.PROSE), zoo.lm("global").log_probs(zoo.PROSE), atol=0.2, rtol=0
    )
