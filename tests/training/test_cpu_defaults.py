"""What a run chooses on a CPU: its precision, and whether compiling pays."""

from itertools import count
from types import SimpleNamespace

import pytest

from blt.training import model as training_model
from blt.training import optimizer
from blt.training.callbacks import compile_trial
from tests.commands import blt, read_json, take_back, train, weights

RUN = ("stage=blt", "patcher=space", "trainer.batch_bytes=256", "trainer.final_valid_bytes=256")


@pytest.fixture
def units(monkeypatch):
    monkeypatch.setattr("blt.training.auto_settings._WIDTH_WORTH_BF16", 32)
    return lambda has: monkeypatch.setattr("blt.training.auto_settings.has_bf16_units", lambda device: has)


@pytest.mark.parametrize(
    ("has_units", "key", "expected"),
    [
        (True, "seed=0", "bfloat16"),
        (False, "seed=0", "float32"),
        (True, "model.encoder.width=16", "float32"),
        (True, "trainer.precision=fp32", "float32"),
    ],
)
def test_bf16_needs_the_units_and_a_wide_model(corpus, units, capsys, has_units, key, expected):
    units(has_units)
    train(corpus, *RUN, "trainer.max_steps=1", key)
    assert f"The first pass ran in {expected}" in capsys.readouterr().err


@pytest.mark.parametrize("had_units", [True, False])
def test_a_resume_on_another_cpu_keeps_the_precision(corpus, units, had_units):
    keys = (*RUN, "trainer.max_steps=2", "trainer.checkpoint_every=1")
    units(had_units)
    train(corpus, *keys)
    expected = weights("run")
    take_back("run", 1)
    units(not had_units)
    train(corpus, *keys)
    assert weights("run") == expected
    assert not read_json("run/run.json")["changes"]


@pytest.mark.parametrize(
    ("precision", "had_units", "has_units", "expected"),
    [
        ("fp32", True, True, "float32"),
        ("auto", False, True, "float32"),
        ("auto", True, True, "bfloat16"),
        ("auto", True, False, "float32"),
    ],
)
def test_a_continued_run_keeps_its_precision_if_the_cpu_suits_it(
    corpus, units, capsys, precision, had_units, has_units, expected
):
    units(had_units)
    train(corpus, *RUN, "trainer.max_steps=1", f"trainer.precision={precision}")
    units(has_units)
    capsys.readouterr()
    blt("train", "continue_from=run", "trainer.max_steps=2", "run_dir=longer", "trainer.accelerator=cpu")
    assert f"The first pass ran in {expected}" in capsys.readouterr().err


def test_the_plan_takes_the_precision_that_training_will(corpus, units):
    def memory(precision):
        keys = ("model=blt_micro", "trainer.accelerator=cpu", f"trainer.precision={precision}")
        blt("plan", *RUN[:2], *keys, f"data.path={corpus}", "output=plan.json")
        return read_json("plan.json")["memory_gb_per_device"]

    units(True)
    assert memory("auto") == memory("bf16") != memory("fp32")
    units(False)
    assert memory("auto") == memory("fp32")


@pytest.fixture
def compiled_passes(monkeypatch):
    """With nothing compiled, and a clock on which a plain step takes 100 s, and a compiled one `seconds`."""
    found, ticks = SimpleNamespace(count=0, seconds=100, compiler_works=True), count(step=50)

    def noting(function, backend):
        def call(*arguments):
            found.count += function.__name__ == "_call_forward" and training_model.torch.is_grad_enabled()
            return function(*arguments)

        return call

    monkeypatch.setattr(training_model, "_compiled_in_training", noting)
    monkeypatch.setattr(optimizer.CompiledAdamW, "_compiled", staticmethod(optimizer._update))
    monkeypatch.setattr(optimizer, "varying", lambda value: value)
    monkeypatch.setattr(compile_trial, "compiler_works", lambda device: found.compiler_works)
    clock = SimpleNamespace(perf_counter=lambda: 2 * next(ticks) + found.count * (found.seconds - 100))
    monkeypatch.setattr(compile_trial, "time", clock)
    return found


@pytest.mark.parametrize(
    ("seconds", "passes", "outcome"),
    [
        (80, 8 + 3, "goes on compiled. A compiled step is 1.25 times"),
        (125, 8, "goes on without compiling. A compiled step is 0.80 times"),
    ],
)
@pytest.mark.slow
def test_a_run_stays_compiled_if_that_pays_and_a_resume_keeps_to_it(
    corpus, compiled_passes, capsys, seconds, passes, outcome
):
    compiled_passes.seconds = seconds
    keys = (*RUN, "trainer.compile=true", "trainer.max_steps=21", "trainer.checkpoint_every=19")
    train(corpus, *keys)
    assert outcome in capsys.readouterr().err
    assert compiled_passes.count == passes
    expected, compiled_passes.count = weights("run"), 0
    take_back("run", 19)
    train(corpus, *keys)
    assert (compiled_passes.count, weights("run")) == (2 * (seconds < 100), expected)


@pytest.mark.slow
def test_a_resume_during_the_trial_compiles_the_steps_that_an_unbroken_run_does(corpus, compiled_passes):
    keys = (*RUN, "trainer.compile=true", "trainer.max_steps=10", "trainer.checkpoint_every=7")
    train(corpus, *keys)
    assert compiled_passes.count == 4  # Steps 5, 6, 8 and 10.
    take_back("run", 7)
    train(corpus, *keys)
    assert compiled_passes.count == 4 + 2


@pytest.mark.parametrize(
    ("steps", "works", "reason"), [(6, True, "200 seconds left"), (7, False, "no working")]
)
def test_a_short_run_or_one_with_no_compiler_goes_without(
    corpus, compiled_passes, capsys, steps, works, reason
):
    compiled_passes.compiler_works = works
    train(corpus, *RUN, "trainer.compile=true", f"trainer.max_steps={steps}")
    assert reason in capsys.readouterr().err
    assert not compiled_passes.count
