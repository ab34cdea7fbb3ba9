import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from blt.nn.cross_attention import BytesReadPatches, PatchesReadBytes
from blt.nn.kernels.by_patch import dots, mixed, pooled
from tests.models.test_blt import LargestTensor


@settings(max_examples=10)
@given(st.lists(st.integers(0, 4), min_size=1, max_size=9), st.integers(1, 3))
def test_the_three_products_and_their_gradients_are_those_of_a_dense_mask(patch, k):
    torch.manual_seed(0)
    n, patch = len(patch), torch.tensor(patch)
    member = torch.eye(5, dtype=torch.float64)[patch]
    w, x, y = (torch.randn(shape).double().requires_grad_() for shape in ((n, k, 2), (n, 2, 3), (5, k, 2, 3)))
    for found, formula, inputs in (
        (dots(x, y, patch), "np,nhd,pkhd->nkh", (x, y)),
        (mixed(w, y, patch), "np,nkh,pkhd->nhd", (w, y)),
        (pooled(w, x, patch, 5), "np,nkh,nhd->pkhd", (w, x)),
    ):
        expected, grad = torch.einsum(formula, member, *inputs), torch.randn_like(found)
        torch.testing.assert_close(
            *([each, *torch.autograd.grad(each, inputs, grad)] for each in (found, expected))
        )


@pytest.mark.parametrize("direction", [PatchesReadBytes, BytesReadPatches])
def test_cross_attention_makes_no_copy_of_k_vectors_for_each_byte(direction):
    n, k, width = 512, 8, 32
    layer, patch = direction(width, 2, 1e-5, 1.0, 0), torch.arange(n) // 32
    of_bytes, of_patches = (torch.randn(shape, requires_grad=True) for shape in ((n, width), (16, k, width)))
    with LargestTensor() as largest:
        if direction is PatchesReadBytes:
            layer(of_patches, of_bytes, patch).sum().backward()
        else:
            layer(of_bytes, layer.for_bytes(of_patches.flatten(1)), patch).sum().backward()
    assert largest.size <= 4 * n * 2 * width  # A byte's own key and value.
