"""What a release offered keeps working, and what it stored keeps opening.

The files under fixtures/format-1 were written by release 0.1.0. They are never regenerated.
"""

import inspect
import shutil
from dataclasses import field, make_dataclass, replace
from functools import reduce
from pathlib import Path

import pytest

import blt
from blt.cli import VERBS
from blt.composing import compose
from blt.data import building
from blt.data import config as data_config
from blt.data.entropy_store import EntropyStore
from blt.identity import stable
from blt.models.construction import skeleton
from blt.models.kinds import MODEL_KINDS
from blt.patching.kinds import PATCHER_KINDS
from blt.schema import flatten, plain
from blt.training.phases import phases_of
from blt.training.pipeline import sharing_key
from tests import commands
from tests.commands import FIXTURES, phases, read_json

RELEASED = read_json(FIXTURES / "format-1" / "interface.json")
# The speedrun is whichever recipe holds the record. An earlier one lives on under another name.
RENAMED = {"experiment=speedrun": "experiment=speedrun_entropy"}
# Defaults that CHANGELOG.md announces.
NEW_DEFAULTS = {
    "trainer.micro_batch_bytes": "auto",
    "trainer.compile": "auto",
    "gpu.flops_per_second": 2.8e14,
}


def as_announced(defaults):
    return {key: NEW_DEFAULTS.get(key.rpartition(":")[2], value) for key, value in defaults.items()}


@pytest.mark.parametrize("name", RELEASED["exports"])
def test_a_released_name_takes_its_released_arguments(name):
    owner, _, member = name.partition(".")
    assert owner in blt.__all__
    found = reduce(getattr, name.split("."), blt)
    if (released := RELEASED["exports"][name]) is None:
        return
    now = inspect.signature(found).parameters
    for index, (parameter, kind, default) in enumerate(released):
        assert now[parameter].kind.name == kind
        assert kind != "POSITIONAL_OR_KEYWORD" or list(now)[index] == parameter
        assert default in (None, repr(now[parameter].default))
    added = [now[each] for each in now.keys() - {parameter for parameter, _, _ in released}]
    assert all(each.default is not each.empty for each in added), member


@pytest.mark.parametrize("verb", RELEASED["commands"])
def test_a_released_command_has_its_keys_and_their_defaults(verb):
    assert verb in VERBS
    now = dict(flatten(compose(verb, ["output=x"] if verb == "export" else []).values))
    assert {key: now.get(key, "missing") for key in RELEASED["keys"][verb]} == as_announced(
        RELEASED["keys"][verb]
    )


def later_keys(configs):
    """Fields that a model or patcher got after the release, and that still have the default which changes nothing."""
    return {
        key
        for each in configs
        for parts in [{"model": each.model, "patcher": each.patcher}]
        for key in dict(flatten(plain(parts), f"{each.stage}:")).keys()
        - dict(flatten(stable(parts), f"{each.stage}:")).keys()
    }


@pytest.mark.parametrize("preset", RELEASED["presets"])
@pytest.mark.slow
def test_a_released_preset_has_its_keys_and_means_the_same(preset):
    values = compose("train", [preset, "run_dir=run"]).values
    assert set(RELEASED["preset_keys"].get(preset, ())) <= dict(flatten(values)).keys()
    configs = phases_of(compose("train", [RENAMED.get(preset, preset), "run_dir=run"]))
    now = {key: value for each in configs for key, value in flatten(plain(each), f"{each.stage}:")}
    changed, default = RELEASED["presets"][preset], as_announced(RELEASED["default"])
    assert {key: now.get(key, "missing") for key in changed} == changed
    # A preset of another kind of model has other fields, so only those that it shares can be compared.
    for key in now.keys() - changed.keys() - later_keys(configs):
        assert now[key] == default.get(key.replace("baseline:", "blt:"), now[key]), key


@pytest.mark.parametrize("model", RELEASED["parameters"])
def test_parameters_keep_their_names(model):
    names = [name for name, _ in skeleton(phases(f"model={model}")[-1].model).named_parameters()]
    assert names == RELEASED["parameters"][model]


def with_a_new_field(cls):
    return make_dataclass(
        cls.__name__,
        [("novelty", int, field(default=7))],
        bases=(cls,),
        namespace={"__module__": cls.__module__},
        frozen=True,
        kw_only=True,
    )


def add_fields(monkeypatch):
    monkeypatch.setattr(data_config, "Source", with_a_new_field(data_config.Source))
    monkeypatch.setattr(
        data_config, "fields", lambda cls, fields=data_config.fields: fields(cls.__bases__[0])
    )
    for kinds, kind in ((MODEL_KINDS, "blt"), (MODEL_KINDS, "byte_lm"), (PATCHER_KINDS, "entropy")):
        monkeypatch.setitem(kinds, kind, with_a_new_field(kinds[kind]))


@pytest.mark.parametrize("new_fields", [False, True])
def test_a_run_that_the_release_stopped_resumes_from_its_stores_to_the_same_end(new_fields, monkeypatch):
    shutil.copytree(FIXTURES / "format-1" / "stopped", ".", dirs_exist_ok=True)
    expected = read_json("expected.json")
    # A store's key holds its files' paths and times, which no checkout keeps.
    monkeypatch.setattr(building, "file_identity", lambda file: (file.name, file.stat().st_size, 1, 1))
    monkeypatch.setattr("blt.data.recipe.ShardWriter", lambda *_: pytest.fail("rebuilt a byte store"))
    monkeypatch.setattr(EntropyStore, "_compute", lambda *_: pytest.fail("rebuilt an entropy store"))
    if new_fields:
        add_fields(monkeypatch)
    commands.blt(*expected["command"])
    assert ("novelty" in Path("run/blt/config.yaml").read_text()) == new_fields
    metrics, lm = read_json("run/blt/metrics.json"), blt.load("run")
    assert {key: metrics[key] for key in expected["metrics"]} == pytest.approx(expected["metrics"], rel=1e-5)
    assert lm.log_probs(expected["text"]).tolist() == pytest.approx(expected["log_probs"], abs=1e-4)
    assert {seed: lm.generate("the ", 40, seed=int(seed), top_k=5) for seed in "012"} == expected["samples"]


def test_a_sweep_finds_the_stage_one_that_the_release_left(monkeypatch):
    add_fields(monkeypatch)
    first = phases("experiment=smoke")[0]
    assert sharing_key(first) == RELEASED["sweep_identity"]
    assert sharing_key(replace(first, model=replace(first.model, novelty=8))) != RELEASED["sweep_identity"]
