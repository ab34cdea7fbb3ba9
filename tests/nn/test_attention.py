import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from blt.batch import Segments
from blt.nn.attention import attend
from tests import reference


def compare(lengths, window, kv_heads, backend, device="cpu", dtype=torch.float32, tolerance=2e-5):
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(sum(lengths), h, 16, generator=generator).to(dtype) for h in (4, kv_heads, kv_heads, 4)
    )
    plain = [x.float().clone().requires_grad_() for x in (q, k, v)]
    expected = reference.attention(*plain, reference.causal_mask(lengths, window))
    tuned = [x.to(device).requires_grad_() for x in (q, k, v)]
    out = attend(*tuned, Segments.of(lengths, device), window, backend)
    ours = [out, *torch.autograd.grad(out, tuned, grad.to(device))]
    theirs = [expected, *torch.autograd.grad(expected, plain, grad.float())]
    with torch.no_grad():  # Short windows then take a path of their own.
        ours.append(attend(*tuned, Segments.of(lengths, device), window, backend))
    theirs.append(expected)
    torch.testing.assert_close([x.float().cpu() for x in ours], theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("backend", ["tiled", "banded"])
@given(
    st.lists(st.integers(1, 200), min_size=1, max_size=4),
    st.none() | st.integers(1, 150),
    st.sampled_from([1, 2, 4]),
)
@example([130, 130, 130, 1, 1], 64, 4)
@example([1030, 70], None, 2)
def test_equals_dense_attention_with_its_window_and_segments(backend, lengths, window, kv_heads):
    compare(lengths, window, kv_heads, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 1, 7, 512])
@pytest.mark.parametrize("lengths", [[1], [700, 1, 33, 1500], [256] * 4])
@pytest.mark.parametrize(
    ("backend", "dtype", "tolerance"),
    [("flash", torch.bfloat16, 6e-2), ("flash", torch.float16, 8e-3), ("banded", torch.float32, 1e-4)],
)
def test_gpu_back_ends_equal_dense_attention(backend, dtype, tolerance, lengths, window):
    compare(lengths, window, 2, backend, "cuda", dtype, tolerance)


def test_a_back_end_that_cannot_run_is_refused():
    with pytest.raises(ValueError, match="Flash attention needs"):
        compare([4], None, 4, "flash")
