import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blt.batch import Segments
from blt.errors import BLTError
from blt.nn.hash_embedding import NgramConfig
from blt.nn.recall import recalled_by_the_last, recalled_in_segments


def by_searching(ids, sizes, depth):
    padded, found = [0] * max(sizes) + ids, []
    for size in sizes:
        ends = [
            end
            for end in range(len(padded) - 1, max(sizes), -1)
            if padded[end - size : end] == padded[-size:]
        ]
        found += ([padded[end] for end in ends if ids[-1]] + [0] * depth)[:depth]
    return found


@given(
    st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=40), min_size=1, max_size=3),
    st.sets(st.integers(1, 5), min_size=1).map(sorted),
    st.integers(1, 3),
)
def test_a_pass_and_a_step_recall_what_a_search_finds(segments, sizes, depth):
    starts = [ids[: stop + 1] for ids in segments for stop in range(len(ids))]
    expected = [by_searching(ids, sizes, depth) for ids in starts]
    inputs, layout = torch.tensor([ids[-1] for ids in starts]), Segments.of([*map(len, segments)])
    assert recalled_in_segments(inputs, layout, sizes, depth).tolist() == expected
    history = layout.recent(inputs, NgramConfig((), recall=tuple(sizes)).ids_for_a_step(layout.longest))
    assert recalled_by_the_last(history, sizes, depth, torch).tolist() == expected
    assert recalled_by_the_last(history.numpy(), sizes, depth, np).tolist() == expected


def test_the_latest_time_comes_first():
    text = torch.tensor(list(b"the cat, the dog; the "))
    last = recalled_in_segments(text, Segments.of([len(text)]), (4, 6), 3)[-1]
    assert bytes(last.tolist()) == b"dc\0" + b"\0\0\0"


@pytest.mark.parametrize(
    "options", [{"recall": (3, 2)}, {"recall": (0,)}, {"recall": (65,)}, {"recall_depth": 0}]
)
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises(BLTError, match=next(iter(options))):
        NgramConfig(**options)
