import random
from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

from blt import BLTError
from blt.batch import Batch, Segment
from blt.distributed.sharding import assign
from blt.models.build import initialised, materialise, skeleton
from blt.nn.config import mean_keys
from blt.nn.layers import first_weights
from tests import reference, zoo


@pytest.mark.parametrize("name", zoo.VARIANTS)
def test_logits_and_gradients_equal_the_dense_reference(name):
    lm, documents = zoo.lm(name), [zoo.PROSE[:70], b"", b"a", zoo.PROSE[70:100]]
    batch, weights = lm.prepare(zoo.packed(*documents)), list(lm.model.parameters())
    parts = zip(
        batch.inputs.split(batch.segments.lengths),
        batch.patches.ends.split(batch.segments.lengths),
        strict=True,
    )
    expected = torch.cat([reference.blt_logits(lm.model, ids.tolist(), ends.tolist()) for ids, ends in parts])
    logits = lm.model(batch)
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    ours, theirs = (torch.autograd.grad(each.square().mean(), weights) for each in (logits, expected))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_every_parameter_gets_a_gradient(name):
    lm = zoo.lm(name)
    output = lm.model.run(batch := lm.prepare(zoo.packed(zoo.PROSE)), with_states=True)
    of_heads = sum(each.total for each in lm.model.extra_terms(output, batch).values())
    grads = torch.autograd.grad(output.losses.sum() + of_heads, list(lm.model.parameters()))
    assert all(grad.isfinite().all() for grad in grads)
    # A softmax over the one byte of a patch does not depend on its query.
    assert sum(not grad.any() for grad in grads) == (2 if name == "byte" else 0)


@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_model_built_on_the_meta_device_starts_like_any_other(name):
    expected = initialised(zoo.lm(name).model.config, 0)
    model = skeleton(expected.config)
    assert all(weight.is_meta for weight in model.parameters())
    materialise(model, torch.device("cpu"))
    assign(model, first_weights(model, 0, {}))
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", [*zoo.VARIANTS, "byte_lm", "byte_cnn", "megabyte", "token_lm"])
def test_flops_are_those_that_torch_counts_in_the_linear_layers(name, monkeypatch):
    lm = zoo.lm(name)
    batch = lm.prepare(Batch.pack([Segment.of(zoo.PROSE, stop=48)] * 8))
    with FlopCounterMode(display=False) as counter:
        lm.model.losses(batch)
    monkeypatch.setattr("blt.nn.mixers.attention.mean_keys", lambda *_: 0)
    config = lm.model.config
    patches = len(batch.tokens) if batch.tokens else batch.patches.slots if batch.patches else len(batch)
    expected = len(batch) * config.flops_per_byte(len(batch) / patches)
    if config.kind == "blt":
        crossings = config.encoder_cross_layers + config.decoder_cross_layers
        expected -= len(batch) * crossings * 4 * config.encoder.width * config.cross_attention.k
    assert counter.get_flop_counts()["Global"][torch.ops.aten.mm] == pytest.approx(expected)


@pytest.mark.parametrize("window", [None, 1, 7, 100])
def test_attention_flops_count_the_keys_in_view(window):
    assert mean_keys(20, window) == pytest.approx(reference.causal_mask([20], window).sum().item() / 20)


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        out = function(*args, **(kwargs or {}))
        for each in out if isinstance(out, tuple | list) else [out]:
            self.size = max(
                self.size, each.untyped_storage().nbytes() if isinstance(each, torch.Tensor) else 0
            )
        return out


@pytest.mark.parametrize("patcher", ["byte", "global", "space", "convolution", "hnet", "hnet_two_stages"])
@pytest.mark.parametrize("kind", ["one byte", "random"])
def test_no_tensor_outgrows_the_logits_whatever_the_patches(patcher, kind):
    data = b"a" * 2047 if kind == "one byte" else random.Random(0).randbytes(2047)
    lm = zoo.lm(patcher)
    batch = lm.prepare(zoo.packed(data))
    with LargestTensor() as largest:
        torch.autograd.grad(lm.model.losses(batch).sum(), list(lm.model.parameters()))
    assert largest.size == 2048 * 260 * 4
    assert b"".join(lm.patches(data)) == data


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: zoo.stack(width=30, heads=4), "must divide width"),
        (lambda: zoo.stack(width=6, heads=2), "even"),
        (lambda: zoo.stack(heads=4, kv_heads=3), "kv_heads"),
        (lambda: zoo.stack(layers=0), "layers must be positive"),
        (lambda: replace(zoo.BLT, decoder=zoo.stack(width=32)), "must equal encoder.width"),
        (lambda: replace(zoo.BLT, **zoo.cross(heads=3)), "cross_attention.heads"),
        (lambda: replace(zoo.BLT, context=7), "even"),
        (lambda: replace(zoo.BLT, pooling="learned", **zoo.cross(encoder="none")), "learned"),
    ],
)
def test_sizes_that_cannot_work_are_refused(make, cause):
    with pytest.raises(BLTError, match=cause):
        make()


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*zoo.VARIANTS, *zoo.OTHERS, "byte_lm", "megabyte", "token_lm"])
@pytest.mark.parametrize(("half", "tolerance"), [(False, 1e-4), (True, 0.1)])
def test_a_gpu_gives_the_gradients_of_the_cpu_and_never_waits_for_the_host(name, half, tolerance):
    lm = zoo.lm(name)
    batch, model = lm.prepare(zoo.packed(zoo.PROSE, b"a", zoo.PROSE[:50])), deepcopy(lm.model).cuda()

    def gradient(model, batch):
        with torch.autocast("cuda", torch.bfloat16, enabled=half):
            output = model.run(batch, with_states=name == "entropy_head")
            of_heads = sum(each.total for each in model.extra_terms(output, batch).values())
            loss = output.losses.mean() + of_heads / len(batch)
        return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])

    expected, batch = gradient(lm.model, batch), batch.to("cuda")
    assert (gradient(model, batch).cpu() - expected).norm() < tolerance * expected.norm()
    # The host must learn how many patches a model has made that cuts its own.
    if name not in ("hnet", "hnet_two_stages", "entropy_head"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            gradient(model, batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
