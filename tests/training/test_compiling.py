from copy import deepcopy
from functools import partial

import pytest
import torch
from lightning.pytorch import Callback
from torch._dynamo.testing import CompileCounterWithBackend

from blt.training import model as training_model
from blt.training.config import OptimizerConfig
from blt.training.model import checkpoint_activations, compile_layers, join_tables, use_attention
from blt.training.module import Module
from blt.training.optimizer import prepare_weights
from tests import zoo
from tests.commands import TEXT, logged, start, train, training, wait

pytestmark = pytest.mark.slow

# Of different numbers of bytes, patches and segments.
BATCHES = [(200, 90), (400,), (33, 141, 20, 64), (128, 128)]


def graphs_after_each_batch(name, prepare=lambda model: None, with_states=False):
    lm = zoo.lm(name)
    plain, compiled = (deepcopy(lm.model).train() for _ in range(2))
    compile_layers(compiled, counter := CompileCounterWithBackend("aot_eager"))
    prepare(compiled)
    counts = []
    for lengths in BATCHES:
        batch, results = lm.prepare(zoo.packed(*(TEXT[size:][:size] for size in lengths))), []
        for model in (plain, compiled):
            model.zero_grad()
            output = model.run(batch, with_states)
            others = [
                *(each.total for each in output.terms.values()),
                *map(torch.mean, output.states.values()),
            ]
            (output.losses.mean() + sum(others) / len(batch)).backward()
            results.append(
                [output.losses, output.states, *(each.grad.to_dense() for each in model.parameters())]
            )
        torch.testing.assert_close(*results, atol=2e-5, rtol=1e-4)
        counts.append(counter.frame_count)
    return counts


@pytest.mark.parametrize(
    "name",
    [
        "global",
        "grouped",
        "no_cross",
        "mamba",
        "convolution",
        "own_mixers",
        "byte_ngrams",
        "recall",
        "byte_cnn",
        "token_lm",
    ],
)
def test_the_model_is_one_graph_and_the_loss_another_for_any_batch(name):
    assert graphs_after_each_batch(name) == [2] * len(BATCHES)


@pytest.mark.parametrize(
    ("prepare", "with_states"),
    [
        (checkpoint_activations, False),
        (lambda model: use_attention(model, "banded"), False),
        (join_tables, True),
    ],
    ids=["checkpointing", "banded", "states"],
)
def test_options_break_no_graph(prepare, with_states):
    assert graphs_after_each_batch("grouped", prepare, with_states) == [2] * len(BATCHES)


def sparse(model):
    prepare_weights(model, OptimizerConfig(lr=1, sparse_hash_updates=True))
    join_tables(model)


@pytest.mark.parametrize(
    ("name", "prepare", "most"),
    [
        ("global", sparse, 6),
        ("megabyte", join_tables, 3),
        ("hnet", join_tables, 7),
        ("hnet_two_stages", join_tables, 8),
    ],
)
def test_what_needs_the_host_makes_a_few_graphs_once(name, prepare, most):
    counts = graphs_after_each_batch(name, prepare)
    assert counts == [counts[0]] * len(BATCHES)
    assert counts[0] <= most


RUN = ("stage=blt", "patcher=space", "trainer.max_steps=6", "trainer.log_every=1", "trainer.batch_bytes=640")


def _log_the_graphs():
    counter, on_end = CompileCounterWithBackend("aot_eager"), Module.on_train_batch_end
    training_model.compile_layers = partial(compile_layers, backend=counter)
    Module.on_train_batch_end = lambda self, *_: (
        self.log_exactly({"graphs": counter.frame_count}),
        on_end(self),
    )


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_compiled_ranks_train_as_one_plain_process_does(corpus, strategy):
    train(corpus, *RUN, "run_dir=plain")
    keys = ("trainer.compile=true", "trainer.deterministic=true", f"trainer={strategy}", "trainer.devices=2")
    assert wait(start(training(corpus, *RUN, *keys), ranks=2, before=_log_the_graphs)) == [0, 0]
    assert logged("run", "loss") == pytest.approx(logged("plain", "loss"), abs=1e-4)
    graphs = logged("run", "graphs")
    assert 0 < graphs[1] == graphs[6] <= 12


def test_the_real_compiler_trains_as_plain_torch_does(corpus, monkeypatch):
    monkeypatch.setattr("blt.training.fit.CompileTrial", lambda module: Callback())
    keys = (*RUN, "optimizer.sparse_hash_updates=true", "model.encoder.mixer=convolution")
    train(corpus, *keys, "run_dir=plain")
    train(corpus, *keys, "trainer.compile=true")
    assert logged("run", "loss") == pytest.approx(logged("plain", "loss"), abs=1e-4)
