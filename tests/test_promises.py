"""What the user docs of the last release showed keeps working, and what any release stored keeps opening.

Release 0.1.0 wrote fixtures/format-1, and 0.2.0 fixtures/format-2. They are never written again.
"""

import inspect
import re
import shutil
from dataclasses import field, make_dataclass, replace
from functools import reduce
from pathlib import Path

import pytest

import blt
from blt.compose import compose
from blt.config.schema import flatten
from blt.data import build, recipes
from blt.data import config as data_config
from blt.data.entropy_store import EntropyStore
from blt.models.build import MODEL_KINDS, skeleton
from blt.patching.kinds import PATCHER_KINDS
from blt.training.pipeline import sharing_key
from tests import commands
from tests.commands import FIXTURES, ROOT, read_json, stages
from tests.data.reading import BUILDER, contents, put

DOCUMENTED = read_json(FIXTURES / "format-2" / "interface.json")
RELEASED = read_json(FIXTURES / "format-1" / "names.json")
# By command and key, the words with which the changelog gives its upgrade step.
WITHDRAWN = {("patch", "dtype"): "`blt patch` no longer takes `dtype`"}


def named(name):
    return reduce(getattr, name.split(".")[1:], blt.LanguageModel if name.startswith("lm.") else blt)


@pytest.mark.parametrize("name", DOCUMENTED["python"])
def test_a_documented_name_takes_its_documented_arguments(name):
    found = named(name)
    if (released := DOCUMENTED["python"][name]) is None:
        assert inspect.isclass(found)
        return
    now = inspect.signature(found).parameters
    for index, (parameter, kind, default) in enumerate(released):
        assert now[parameter].kind.name == kind
        assert kind != "POSITIONAL_OR_KEYWORD" or list(now)[index] == parameter
        assert default in (None, repr(now[parameter].default))
    added = [now[each] for each in now.keys() - {parameter for parameter, _, _ in released}]
    assert all(each.default is not each.empty for each in added)


def test_the_documented_members_of_classes_are_there():
    for owner, _, member in (name.rpartition(".") for name in DOCUMENTED["members"]):
        assert member in (*dir(named(owner)), *getattr(named(owner), "__dataclass_fields__", ())), owner


@pytest.mark.parametrize("verb", DOCUMENTED["keys"])
def test_a_command_has_its_documented_keys_or_the_changelog_has_an_upgrade_step(verb):
    now = dict(flatten(compose(verb, ["output=x"] if verb == "export" else []).values))
    for key in {*DOCUMENTED["keys"][verb]} - now.keys():
        assert WITHDRAWN[verb, key] in (ROOT / "CHANGELOG.md").read_text()


def test_a_documented_preset_is_there_or_the_changelog_has_an_upgrade_step():
    changes = re.findall(r"^\| (.*) \| .* \|$", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    for each in DOCUMENTED["presets"]:
        is_withdrawn = any(f"`{each}`" in change and "are gone" in change for change in changes)
        assert (ROOT / f"configs/{each.replace('=', '/')}.yaml").exists() != is_withdrawn, each


@pytest.mark.parametrize("model", RELEASED["parameters"])
def test_parameters_keep_their_names(model):
    names = [name for name, _ in skeleton(stages(f"model={model}")[-1].model).named_parameters()]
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


def unpack(run, monkeypatch):
    """Returns what the release made of the run, when nothing stopped it."""
    shutil.copytree(FIXTURES / run, ".", dirs_exist_ok=True)
    # A store's key holds its files' paths and times, which no checkout keeps.
    for module in (build, recipes):
        monkeypatch.setattr(module, "file_identity", lambda file: (file.name, file.stat().st_size, 1, 1))
    return read_json("expected.json")


@pytest.mark.parametrize(
    ("run", "change"),
    [
        ("format-1/stopped", None),
        # Today's readers would leave out its test.jsonl and a copy in its validation data.
        ("format-2/splits", "new fields"),
        ("format-2/alpaca", "no cache"),  # And here they would add system prompts.
        *(
            pytest.param(*each, marks=pytest.mark.slow)
            for each in (
                ("format-1/stopped", "new fields"),
                ("format-2/splits", "no cache"),
                ("format-2/splits", "stage 2 not begun"),
                ("format-2/alpaca", None),
            )
        ),
    ],
)
def test_a_run_that_a_release_stopped_resumes_to_the_same_end(run, change, monkeypatch):
    expected = unpack(run, monkeypatch)
    if change == "no cache":
        shutil.rmtree("cache")
    else:
        monkeypatch.setattr(recipes, "ShardWriter", lambda *_: pytest.fail("rebuilt a byte store"))
        monkeypatch.setattr(EntropyStore, "_compute", lambda *_: pytest.fail("rebuilt an entropy store"))
    if change == "new fields":
        add_fields(monkeypatch)
    if change == "stage 2 not begun":
        shutil.rmtree("run/blt")
    commands.blt(*expected["command"])
    folder = Path("run/blt" if Path("run/blt").exists() else "run")
    assert ("novelty" in (folder / "config.yaml").read_text()) == (change == "new fields")
    metrics, lm = read_json(folder / "metrics.json"), blt.load("run")
    assert {key: metrics[key] for key in expected["metrics"]} == pytest.approx(expected["metrics"], rel=1e-5)
    assert lm.log_probs(expected["text"]).tolist() == pytest.approx(expected["log_probs"], abs=1e-4)
    assert {seed: lm.generate("the ", 40, seed=int(seed), top_k=5) for seed in "012"} == expected["samples"]


def test_eval_leaves_out_the_copies_that_a_release_scored(monkeypatch):
    unpack("format-2/splits", monkeypatch)
    for name in ("run", "run/best", "run/checkpoints/step_3.ckpt"):
        commands.blt("eval", f"checkpoint={name}", "cache_dir=cache", "output=result.json")
        assert read_json("result.json")["documents"] == 1


def test_a_llama_that_a_release_saved_gives_its_reply():
    expected = read_json(FIXTURES / "format-2/llama/expected.json")
    assert (
        blt.load(FIXTURES / "format-2/llama").chat(expected["messages"], 30, temperature=0)
        == expected["reply"]
    )


@pytest.mark.parametrize(
    ("name", "content", "before", "now"),
    [
        ("a.jsonl", '"text"', [b"text"], [b"text"]),
        ("a.fa", ">a\nACGT", [b">a\nACGT"], [b"ACGT"]),
        ("a.csv", "id, text\n1, a", [b" a"], [b"a"]),
    ],
)
def test_a_new_run_takes_an_earlier_store_only_if_it_would_build_the_same(name, content, before, now):
    put(name, content)
    assert contents(BUILDER.whole(data_config.Source(name), build.Pin(2))) == before
    assert contents(BUILDER.whole(data_config.Source(name))) == now
    assert len(list(Path("cache/bytes").glob("*/manifest.json"))) == 1 + (before != now)


def test_a_new_run_never_takes_a_store_that_does_not_say_what_it_read():
    put("a.jsonl", '"text"')
    old = BUILDER.whole(data_config.Source("a.jsonl"), build.Pin(1)).shards[0].stem
    commands.edit_json(
        old.parent / "manifest.json",
        lambda all: {key: all[key] for key in all.keys() - {"warnings", "columns"}},
    )
    assert BUILDER.whole(data_config.Source("a.jsonl")).shards[0].stem != old
    assert BUILDER.whole(data_config.Source("a.jsonl"), build.Pin(1)).shards[0].stem == old


def test_a_sweep_finds_the_stage_one_that_the_release_left(monkeypatch):
    add_fields(monkeypatch)
    first = stages("experiment=smoke")[0]
    assert sharing_key(first) == RELEASED["sweep_identity"]
    assert sharing_key(replace(first, model=replace(first.model, novelty=8))) != RELEASED["sweep_identity"]
