import itertools
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from blt.batch import EOS
from blt.data import build
from blt.data.config import Source
from blt.data.rows import Grid, Mixture, Quota, RowOrder, StepShape


@given(st.integers(1, 600), st.integers(0, 99))
@example(17_001, 0)
def test_each_pass_reads_every_row_once(rows, seed):
    order = RowOrder(rows, 64, seed)
    first, second = (
        [order.row(draw) for draw in range(sweep * rows, (sweep + 1) * rows)] for sweep in (0, 1)
    )
    assert sorted(first) == sorted(second) == list(range(rows))
    if rows > 20:
        assert first != second
        assert sum(later == earlier + 1 for earlier, later in itertools.pairwise(first)) < rows / 3
    for draws in (1, rows // 3, rows):
        assert {row // order.block_rows for row in first[:draws]} <= set(order.blocks(draws))


def test_the_order_of_a_huge_store_costs_nothing_and_spreads_over_it():
    order = RowOrder(10**11, 8192, seed=0)
    assert {order.row(draw) // 10**10 for draw in range(300)} == set(range(10))
    assert len(order.blocks(300)) == 256


def test_every_position_is_a_target_once_a_pass_across_shards(monkeypatch):
    monkeypatch.setattr(build, "SHARD_BYTES", 50)
    Path("d").mkdir()
    for start in range(0, 255, 15):
        Path(f"d/{start}").write_bytes(bytes(range(start, start + 15)))
    grid = Grid(build.StoreBuilder(Path("cache")).whole(Source("d", format="raw")), 10, seed=0)
    batch = Mixture([grid], [1]).batch(range(grid.rows))
    assert Counter(batch.targets.tolist()) == dict.fromkeys(range(4, 259), 1) | {EOS: 17}
    within = (batch.inputs > EOS) & (batch.targets > EOS)
    assert (batch.targets - batch.inputs)[within].eq(1).all()


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 7), st.integers(0, 5))
def test_the_rows_of_a_step_do_not_depend_on_ranks_or_accumulation(rows, most, ranks, step):
    shape = StepShape.fitting(rows, most, ranks)
    turns = range(step * shape.accumulation, (step + 1) * shape.accumulation)
    parts = [shape.indices(turn, rank) for turn in turns for rank in range(ranks)]
    assert [index for part in parts for index in part] == list(range(step * rows, (step + 1) * rows))
    assert max(map(len, parts)) <= most


def test_a_mixture_keeps_its_weights_from_the_first_rows_on():
    quota = Quota([7, 2, 1])
    draws = [quota.draw(index) for index in range(25_000)]
    for rows in (20, 333, 25_000):
        assert quota.draws(rows) == pytest.approx([0.7 * rows, 0.2 * rows, 0.1 * rows], abs=1)
        assert sorted(draws[:rows]) == [
            (source, n) for source, count in enumerate(quota.draws(rows)) for n in range(count)
        ]
