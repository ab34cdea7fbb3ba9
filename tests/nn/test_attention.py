import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from blt.batch import Segments
from blt.nn.kernels import tiled_attention
from blt.nn.kernels.attention import attend
from blt.training.cpu_tuning import widest_products
from tests import reference


def compare(lengths, window, kv_heads, backend, device="cpu", dtype=torch.float32, tolerance=2e-5, width=16):
    generator = torch.Generator().manual_seed(0)
    q, k, v, grad = (
        torch.randn(sum(lengths), h, width, generator=generator).to(dtype) for h in (4, kv_heads, kv_heads, 4)
    )
    plain = [x.float().clone().requires_grad_() for x in (q, k, v)]
    expected = reference.attention(*plain, reference.causal_mask(lengths, window))
    tuned = [x.to(device).requires_grad_() for x in (q, k, v)]
    out = attend(*tuned, Segments.of(lengths, device), window, backend)
    ours = [out, *torch.autograd.grad(out, tuned, grad.to(device))]
    theirs = [expected, *torch.autograd.grad(expected, plain, grad.float())]
    with torch.no_grad():  # No weights are then kept.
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
@example([9, 1100, 300], 200, 1)
@example([700, 90], 130, 4)
@example([900], 260, 4)
@example([3, 210, 210, 210, 1, 1], 140, 2)
@example([150, 150], None, 1)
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


@pytest.mark.gpu
def test_flash_attention_takes_a_head_width_that_its_kernel_does_not():
    compare([90, 1, 33], 7, 2, "flash", "cuda", torch.float16, 8e-3, width=12)


@pytest.mark.gpu
@pytest.mark.skipif(torch.__version__ < "2.13", reason="its flash attention may take no grouped keys")
@pytest.mark.parametrize("window", [None, 7])
def test_flash_attention_shares_grouped_keys(window):
    compare([700, 1, 33], window, 2, "flash_grouped", "cuda", torch.bfloat16, 6e-2)


@pytest.mark.parametrize(("lengths", "window"), [([90, 200, 31, 150], 20), ([40, 1400, 170, 170, 170], 150)])
def test_a_head_may_take_several_tiles(lengths, window, monkeypatch):
    monkeypatch.setattr(tiled_attention, "_SCORES_IN_A_TILE", 2**11 if window == 20 else 2**16)
    tiled_attention._runs.cache_clear()
    compare(lengths, window, 2, "tiled")
    tiled_attention._runs.cache_clear()


@pytest.mark.parametrize("has_units", [False, True])
@pytest.mark.parametrize(("lengths", "window"), [([90, 200, 31], 20), ([300, 300, 7], 150)])
def test_tiles_in_bf16_are_as_near_as_flash_attention_must_be(lengths, window, has_units, monkeypatch):
    monkeypatch.setattr(tiled_attention, "has_bf16_units", lambda _: has_units)
    compare(lengths, window, 2, "tiled", dtype=torch.bfloat16, tolerance=3e-2)


@pytest.mark.parametrize(("lengths", "window"), [([90, 200, 31], 20), ([300, 300, 7], 150)])
def test_tiles_are_exact_with_the_widest_products(lengths, window):
    with widest_products(torch.device("cpu")):
        compare(lengths, window, 2, "tiled", width=64)


def test_a_back_end_that_cannot_run_is_refused():
    with pytest.raises(ValueError, match="Flash attention needs"):
        compare([4], None, 4, "flash")
