from copy import deepcopy

import pytest
import torch
from torch.profiler import profile

from blt.models.build import seeded
from blt.nn.hash_embedding import HashEmbedding, NgramConfig
from blt.training.model import join_tables
from tests import zoo

BATCH = zoo.packed(zoo.PROSE, b"ferry")


def separate_and_joined(sparse=False, **options):
    separate = HashEmbedding(NgramConfig(rows=53, **options), 260, 8)
    for table in separate.hash_tables:
        table.sparse = sparse
    join_tables(joined := deepcopy(separate))
    return separate, joined


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dropout", [0, 0.4])
def test_one_look_up_gives_the_sums_and_gradients_of_separate_ones(sparse, dropout):
    results, calls = [], []
    for embedding in separate_and_joined(sparse, dropout=dropout):
        embedding.hash_tables[1].requires_grad_(False)
        with seeded(0), profile() as trace:
            out = embedding.of(BATCH)
        out.square().sum().backward()
        assert embedding.hash_tables[0].weight.grad.is_sparse == sparse
        results.append(
            [out, *(each.grad.to_dense() for each in embedding.parameters() if each.requires_grad)]
        )
        calls.append(
            sum(event.name in ("aten::embedding", "aten::embedding_bag") for event in trace.events())
        )
    torch.testing.assert_close(*results)
    assert calls == [1 + 6, 1 + 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda embedding: embedding.double(),
        lambda embedding: embedding.hash_tables[2].register_forward_hook(lambda _, __, rows: 2 * rows),
        lambda embedding: setattr(embedding.hash_tables[2], "weight", embedding.hash_tables[0].weight),
        lambda embedding: setattr(embedding.hash_tables[2], "weight", torch.nn.Parameter(torch.ones(53, 8))),
        lambda embedding: embedding.hash_tables[2].weight.data.mul_(3),
    ],
    ids=["moved", "hooked", "tied", "replaced", "written to"],
)
def test_joined_tables_follow_what_is_done_to_one_of_them(change):
    embeddings = separate_and_joined()
    for embedding in embeddings:
        change(embedding)
    torch.testing.assert_close(*(each.of(BATCH) for each in embeddings))
