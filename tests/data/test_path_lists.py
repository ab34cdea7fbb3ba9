"""`data.path` and `data.valid_path` as lists."""

import json
import logging
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from blt import BLTError
from blt.data.config import Source
from tests import commands
from tests.commands import TEXT, read_json, refusal, stages, stop_at, train, weights
from tests.data.reading import BUILDER, contents, put


@pytest.mark.parametrize(
    ("typed", "path"),
    [
        ("[a.txt,more/]", ("a.txt", "more/")),
        ("[a.txt]", ("a.txt",)),
        (
            "[ my text (1).txt , 字/*.md,Ann's,007,null,]",
            ("my text (1).txt", "字/*.md", "Ann's", "007", "null"),
        ),
        ("[part[12].txt,[ab]*]", ("part[12].txt", "[ab]*")),
        (str(["a, b].txt", "Ann's"]), ("a, b].txt", "Ann's")),
        ("[${oc.env:BLT_UNSET,here}/a,b]", ("here/a", "b")),
        (f"[{','.join(['a.txt'] * 99)}]", ("a.txt",) * 99),
        ("[draft]", "[draft]"),
        ("[a,b]", "[a,b]"),
        ("[ab]*.txt", "[ab]*.txt"),
        ("[ab]/part[12]", "[ab]/part[12]"),
    ],
    ids=lambda each: str(each)[:20],
)
def test_brackets_make_a_list_unless_they_belong_to_a_name_or_a_glob(typed, path):
    Path("[draft]").mkdir()
    Path("[a,b]").touch()
    data = stages(f"data.path={typed}", f"data.valid_path={typed}")[-1].data
    assert data.path == data.valid_path == path


def test_yaml_and_the_sources_of_a_mixture_take_lists():
    put("conf/data/mine.yaml", "defaults: [default]\npath: [a.txt, 2024]")
    mine = ("--config-dir=conf", "data=mine")
    assert stages(*mine)[-1].data.path == ("a.txt", "2024")
    assert stages(*mine, "data.path=b.txt")[-1].data.path == "b.txt"
    mixture = stages("data.sources={x:{path:[a.txt,more/]}}", "data.sources.x.valid_path=[é,b]")[-1].data
    assert mixture.named_sources() == {"x": Source(("a.txt", "more/"), ("é", "b"))}


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("data.path=[]", "path is empty"),
        ("data.valid_path=[a.txt,'']", "path is empty"),
        ("data.path=[a.txt,gone]", "No such file or folder: gone"),
        ("data.sources={x:{path:[a.txt,[b]]}}", "x.path: name a file, a folder, a glob or a list of them"),
        ("data.path=[a.txt],[b.txt]", "Add -m to sweep"),
    ],
)
def test_a_mistake_in_a_list_is_named(key, cause, capsys):
    put("a.txt", "text")
    assert cause in refusal(capsys, "prepare", key)


def test_paths_are_read_in_their_order_and_each_file_once():
    for name in ("z.txt", "more/a.txt", "more/b.txt", "more/c.md"):
        put(name, name)
    Path("link.txt").symlink_to("z.txt")
    source = Source(("z.txt", "more/b*", "more", "more/../z.txt", "link.txt", "z.txt"), exclude=("*.md",))
    assert contents(BUILDER.whole(source)) == [b"z.txt", b"more/b.txt", b"more/a.txt"]


def test_each_path_means_what_it_means_alone(caplog):
    caplog.set_level(logging.INFO, "blt")
    for name in ("d/train.jsonl", "d/valid.jsonl", "d/test.jsonl", "dev/extra.jsonl", "notes.rst"):
        put(name, json.dumps(name))
    corpus = BUILDER.corpus(Source(("d/train.jsonl", "d", "dev/extra.jsonl", "notes.rst")))
    assert contents(corpus.train) == [b"d/train.jsonl", b"dev/extra.jsonl", b'"notes.rst"']
    assert contents(corpus.valid) == [b"d/valid.jsonl"]
    assert "d/train.jsonl, d, dev/extra.jsonl and 1 more: validating on d/valid.jsonl" in caplog.text
    assert b"d/test.jsonl" in contents(BUILDER.corpus(Source(("d", "d/test.jsonl"))).train)


def test_listed_validation_files_are_kept_out_of_training():
    for name in "abc":
        put(f"d/{name}.txt", name)
    with pytest.raises(BLTError, match=r"c\.txt is in both"):
        BUILDER.corpus(Source("d", ("d/b.txt", "d/c.txt"), exclude=("b.txt",)))
    corpus = BUILDER.corpus(Source("d", ("d/b.txt", "d/c.txt"), exclude=("b.txt", "c.txt")))
    assert (contents(corpus.train), contents(corpus.valid)) == ([b"a"], [b"b", b"c"])
    put("v/b.txt", "left out")
    put("v/e.txt", "e")
    assert contents(BUILDER.validation(Source("d", ("d/b.txt", "v"), exclude=("b.txt",)))) == [b"b", b"e"]


@pytest.fixture
def project(corpus, monkeypatch):
    shutil.copytree(corpus, "project/more", ignore=shutil.ignore_patterns("??.txt"))
    for number, name in enumerate(("z.txt", "v1.txt", "v2.txt")):
        put(f"project/{name}", TEXT[20_000 + 900 * number :][:900])
    monkeypatch.chdir("project")


def test_prepare_plan_and_patch_read_all_of_a_list(project, capsys):
    keys = ("data.path=[z.txt,more/,more/1.txt]", "patcher=strided")
    commands.blt("prepare", *keys, "workers=1")
    assert (
        "z.txt, more/, more/1.txt: 11 files (11 .txt): 11 documents, 10,900 bytes" in capsys.readouterr().err
    )
    commands.blt("patch", *keys, "patch_size=100", "json=true")
    assert json.loads(capsys.readouterr().out)["schemes"]["strided"]["histogram"] == {"100": 109}
    commands.blt("plan", *keys, "data.valid_path=[v1.txt,v2.txt]", "output=plan.json")
    assert read_json("plan.json")["data"]["bytes"] == 10_900 + 11


@pytest.mark.slow
def test_a_run_on_lists_resumes_continues_and_is_scored_from_another_folder(project, monkeypatch, capsys):
    keys = ("stage=blt", "patcher=space", "data.valid_path=[v1.txt,v2.txt]")
    train("[z.txt,more/]", *keys, "run_dir=unbroken")
    with monkeypatch.context() as patch:
        stop_at(2, patch)
        with pytest.raises(SystemExit, match="143"):
            train("[z.txt,more/]", *keys)
    monkeypatch.chdir("more")
    train("[../z.txt,.]", *keys, "data.valid_path=[../v1.txt,../v2.txt]", "run_dir=../run")
    assert weights("../run") == weights("../unbroken")

    monkeypatch.chdir("../..")
    commands.blt("train", "continue_from=project/unbroken", "trainer.max_steps=5", "run_dir=longer")
    assert read_json("longer/blt/run.json")["data"] == read_json("project/unbroken/run.json")["data"]
    commands.blt("eval", "checkpoint=project/run", "output=eval.json")
    assert read_json("eval.json")["sets"]["v1.txt, v2.txt (held out)"]["bpb"] == pytest.approx(
        read_json("project/run/metrics.json")["valid_bpb"], abs=1e-5
    )
    named = ("data.path=[project/z.txt,project/v1.txt]", "sets.own=[project/v1.txt,project/more/1*]")
    commands.blt("eval", "checkpoint=project/run", *named, "output=eval.json")
    sets = read_json("eval.json")["sets"]
    assert {name: each["bytes"] for name, each in sets.items()} == {"z.txt, v1.txt": 1800, "own": 1900}
    commands.blt("report", "runs=project/unbroken")
    assert "v1.txt, v2.txt (" in Path("outputs/report/report.csv").read_text()


@pytest.mark.slow
def test_a_sweep_goes_over_lists(monkeypatch):
    paths = []

    def run_stages(stages):
        paths.append(stages[-1].data.path)
        return SimpleNamespace(metrics={"valid_bpb": 1.0})

    monkeypatch.setattr("blt.cli.train.run_stages", run_stages)
    commands.blt("train", "-m", "data.path=[a.txt,more/],[b.txt],c.txt")
    commands.blt("train", "-m", "data.path=[my text,字]", "seed=0,1")
    assert paths == [("a.txt", "more/"), ("b.txt",), "c.txt", ("my text", "字"), ("my text", "字")]
