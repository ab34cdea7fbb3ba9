"""Backward passes that are written out for speed give torch's own gradients."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from blt.nn.kernels.by_patch import max_by_patch
from blt.nn.kernels.table_lookup import bag_sums
from blt.nn.mixers.convolution import _Convolved

SIZES, SEEDS = st.integers(1, 9), st.integers(0, 99)


def check_alike(ours, theirs, *inputs):
    results = []
    for function in (ours, theirs):
        own = [each.clone().requires_grad_() for each in inputs]
        out = function(*own)
        results.append([out, *torch.autograd.grad(out, own, torch.arange(out.numel()).view_as(out).cos())])
    torch.testing.assert_close(*results)


@given(st.lists(st.integers(0, 4), min_size=1, max_size=6).filter(any), SIZES, SEEDS)
def test_a_maximum_with_ties_and_empty_patches(lengths, width, seed):
    own = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    x = torch.randint(-3, 2, (len(own), width), generator=torch.Generator().manual_seed(seed)).float()
    check_alike(
        lambda x: max_by_patch(x, own, len(lengths)),
        lambda x: torch.stack(
            [each.amax(0) if len(each) else x.new_zeros(width) for each in x.split(lengths)]
        ),
        x,
    )


@given(SIZES, SIZES, SIZES, SEEDS)
def test_sums_of_a_tables_entries(n, entries, length, seed):
    draws = torch.Generator().manual_seed(seed)
    rows, weight = (
        torch.randint(length, (n, entries), generator=draws),
        torch.randn(length, 3, generator=draws),
    )
    check_alike(lambda weight: bag_sums(weight, rows), lambda weight: weight[rows].sum(1), weight)


@given(SIZES, SIZES, st.integers(1, 5), SEEDS)
def test_a_convolution(n, width, taps, seed):
    draws = torch.Generator().manual_seed(seed)
    x, kernel = torch.randn(n + taps - 1, width, generator=draws), torch.randn(width, taps, generator=draws)
    check_alike(_Convolved.apply, lambda x, kernel: F.conv1d(x.T, kernel[:, None], groups=width).T, x, kernel)
