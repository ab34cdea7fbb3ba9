import pytest
import torch
import torch.nn.functional as F
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

from blt import BLTError, Segments
from blt.nn.kernels import scan
from blt.nn.kernels.fused import ACTIVATIONS
from blt.nn.transformer import Transformer, stack_flops
from tests import zoo
from tests.models.test_blt import LargestTensor

lengths = st.lists(st.integers(1, 70), min_size=1, max_size=4)


@settings(max_examples=15)
@given(lengths, st.sampled_from([0.001, 0.3, 50.0]))
@example([1, 1100, 1], 0.001)
def test_fading_sums_are_those_of_a_loop(lengths, rate):
    torch.manual_seed(0)
    segments = Segments.of(lengths)
    log_decays, values = -rate * torch.rand(sum(lengths), 2), torch.randn(sum(lengths), 2, 3)
    inputs = log_decays.requires_grad_(), values.requires_grad_()
    expected, state = [], torch.zeros(2, 3)
    for starts, log_decay, value in zip(segments.starts, log_decays, values, strict=True):
        expected.append(state := value + state * log_decay.exp()[:, None] * ~starts)
    found = scan.fading_sums(scan.restarting(log_decays, segments.starts), values)
    torch.testing.assert_close(found, torch.stack(expected), atol=1e-4, rtol=1e-4)
    grad = torch.randn_like(found)
    ours, theirs = (torch.autograd.grad(each, inputs, grad) for each in (found, torch.stack(expected)))
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize("lengths", [[1], [5, 1, 43], [700]])
def test_mamba_gives_the_outputs_and_gradients_of_transformers(lengths):
    from transformers import Mamba2Config
    from transformers.models.mamba2.modeling_mamba2 import Mamba2Mixer

    torch.manual_seed(0)
    ours = Transformer(zoo.mamba(1, state_size=8)).layers[0]
    sizes = {
        "hidden_size": 16,
        "num_heads": 4,
        "head_dim": 8,
        "state_size": 8,
        "n_groups": 1,
        "chunk_size": 32,
    }
    theirs = Mamba2Mixer(Mamba2Config(**sizes), 0)
    pairs = {
        ours.projection.weight: theirs.in_proj.weight,
        ours.taps.kernel.weight: theirs.conv1d.weight,
        ours.taps_bias.weight: theirs.conv1d.bias,
        ours.step_bias.weight: theirs.dt_bias,
        ours.log_rates.weight: theirs.A_log,
        ours.skip.weight: theirs.D,
        ours.norm.weight: theirs.norm.weight,
        ours.out.weight: theirs.out_proj.weight,
    }
    assert len(pairs) == len(list(theirs.parameters()))
    for own, other in pairs.items():
        other.data.copy_(own.data.add_(0.2 * torch.randn_like(own)).view_as(other))
    x, weights = torch.randn(2, sum(lengths), 16)
    found = ours.mix(x, Segments.of(lengths))
    expected = torch.cat([theirs(part[None])[0] for part in x.split(lengths)])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    grads = torch.autograd.grad((found * weights).mean(), list(pairs))
    for own, other in zip(
        grads, torch.autograd.grad((expected * weights).mean(), list(pairs.values())), strict=True
    ):
        torch.testing.assert_close(own, other.view_as(own), atol=1e-5, rtol=1e-4)


@settings(max_examples=10)
@given(lengths, st.integers(1, 6))
def test_the_convolution_is_torchs_over_each_segment_alone(lengths, taps):
    layer, x = Transformer(zoo.convolution(1, taps=taps)).layers[0].taps, torch.randn(sum(lengths), 16)
    kernel = layer.kernel.weight[:, None]
    expected = [F.conv1d(F.pad(part.T, (taps - 1, 0)), kernel, groups=16).T for part in x.split(lengths)]
    torch.testing.assert_close(layer(x, Segments.of(lengths)), torch.cat(expected))


@pytest.mark.parametrize("make", [zoo.mamba, zoo.convolution])
def test_work_and_memory_are_linear_in_the_length_and_as_counted(make):
    config, flops, sizes = make(width=32, activation="relu2"), [], []
    for length in (2048, 8192):
        with FlopCounterMode(display=False) as counter, LargestTensor() as largest:
            Transformer(config)(torch.randn(length, 32), Segments.of([length]))
        flops.append(counter.get_total_flops() / length)
        sizes.append(largest.size / length)
    assert flops[1] == pytest.approx(flops[0], rel=0.01)
    assert sizes[1] == pytest.approx(sizes[0], rel=0.01)
    # Torch also counts the masked half of each block.
    assert 0.85 * flops[0] < stack_flops(config, 2048) <= 1.0001 * flops[0]


@pytest.mark.parametrize("activation", ACTIVATIONS.values())
def test_an_activation_has_the_gradient_of_its_plain_form(activation):
    assert torch.autograd.gradcheck(activation, torch.randn(5, 4, dtype=torch.float64, requires_grad=True))


@pytest.mark.parametrize("key", ["taps", "state_size"])
def test_sizes_that_cannot_work_are_refused(key):
    with pytest.raises(BLTError, match=key):
        zoo.stack(**{key: 0})
