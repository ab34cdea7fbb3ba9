import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from blt.batch import Segments
from blt.errors import BLTError
from blt.nn.hash_embedding import NgramConfig, recalled_by_the_last, recalled_in_segments


def by_searching(ids, sizes):
    padded, found = [0] * max(sizes) + ids, []
    for size in sizes:
        ends = [
            end
            for end in range(len(padded) - 1, max(sizes), -1)
            if padded[end - size : end] == padded[-size:]
        ]
        found += [padded[ends[0]] if ends and ids[-1] else 0]
    return found


@given(
    st.lists(st.lists(st.integers(0, 3), min_size=1, max_size=40), min_size=1, max_size=3),
    st.sets(st.integers(1, 5), min_size=1).map(sorted),
)
def test_a_pass_and_a_step_recall_what_a_search_finds(segments, sizes):
    starts = [ids[: stop + 1] for ids in segments for stop in range(len(ids))]
    expected = [by_searching(ids, sizes) for ids in starts]
    inputs, layout = torch.tensor([ids[-1] for ids in starts]), Segments.of([*map(len, segments)])
    assert recalled_in_segments(inputs, layout, sizes).tolist() == expected
    history = layout.recent(inputs, NgramConfig((), recall=tuple(sizes)).ids_for_a_step(layout.longest))
    assert recalled_by_the_last(history, sizes, torch).tolist() == expected
    assert recalled_by_the_last(history.numpy(), sizes, np).tolist() == expected


def test_it_is_the_latest_time_that_counts():
    text = torch.tensor(list(b"the cat, the dog; the "))
    last = recalled_in_segments(text, Segments.of([len(text)]), (1, 4, 6))[-1]
    assert bytes(last.tolist()) == b"td\0"


@pytest.mark.parametrize("options", [{"recall": (3, 2)}, {"recall": (0,)}, {"recall": (65,)}])
def test_bad_settings_are_refused_by_name(options):
    with pytest.raises(BLTError, match=next(iter(options))):
        NgramConfig(**options)
