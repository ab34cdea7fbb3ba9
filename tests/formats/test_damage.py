"""Damage to any file of a run or a model is noticed or harmless, and an editor does none."""

import csv
import io
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import blt
from blt.reports.metrics_file import read_rows
from tests import commands, zoo
from tests.commands import read_json, take_back
from tests.data.reading import put

DAMAGE = st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 8))
CHECKPOINT = "checkpoints/step_00000002.ckpt"
RUN_FILES = [
    "model/README.md",
    "best/README.md",
    *("run.json", "config.yaml", "scored.json", "metrics.csv", "metrics.json"),
    *(
        f"{folder}/{name}"
        for folder in ("model", "best", "patcher")
        for name in ("config.json", "model.safetensors")
    ),
    *(f"{CHECKPOINT}/{name}" for name in ("progress.json", ".metadata", "__0_0.distcp")),
]


def damage(file, where, bit):
    """Flips that bit, or for the ninth cuts the file there."""
    data = bytearray(Path(file).read_bytes())
    at = int(where * len(data))
    data[at:] = b"" if bit == 8 else bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
    Path(file).write_bytes(data)


def same_or_named(file, read, expected):
    try:
        assert read() == expected
    except blt.BLTError as error:
        assert Path(file).name in str(error)  # noqa: PT017
        assert Path(file).parent.name in str(error)  # noqa: PT017


def scores(name):
    return blt.load(name).log_probs(zoo.PROSE[:40]).tolist()


@pytest.mark.parametrize("name", ["global", "token_lm"])
@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
@settings(max_examples=60)
@given(DAMAGE, st.sampled_from([1, 1e-3]))
def test_a_model_folder_gives_the_same_or_names_its_damaged_file(name, file, how, reach):
    shutil.rmtree("model", ignore_errors=True)
    zoo.lm(name).save("model")
    damage(f"model/{file}", how[0] * (reach if file.endswith("tensors") else 1), how[1])
    same_or_named(f"model/{file}", lambda: scores("model"), zoo.lm(name).log_probs(zoo.PROSE[:40]).tolist())


def test_a_folder_with_no_checksum_names_its_damaged_tokenizer():
    zoo.lm("token_lm").save("model")
    data = Path("model/model.safetensors").read_bytes()
    Path("model/model.safetensors").write_bytes(
        data.replace(b"crc32", b"other").replace(b'"merges"', b'"merges ')
    )
    with pytest.raises(blt.BLTError, match=r"tokenizer in model/model\.safetensors is damaged"):
        blt.load("model")


@pytest.fixture(scope="module")
def run(tmp_path_factory, corpus):
    """Its folder, and the keys that resume a copy of it."""
    folder = tmp_path_factory.mktemp("damage")
    put(folder / "valid/copy.txt", (corpus / "7.txt").read_bytes())
    put(folder / "valid/fresh.txt", zoo.PROSE)
    keys = (
        "stage=blt",
        "patcher=subword",
        "patcher.vocab_size=300",
        "trainer.checkpoint_every=2",
        "trainer.valid_every=2",
    )
    keys = commands.training(corpus, *keys, f"data.valid_path={folder}/valid", f"cache_dir={folder}/cache")[
        1:
    ]
    return blt.train(*keys, f"run_dir={folder}/run").folder, keys


def copied(run, stopped=False):
    shutil.rmtree("run", ignore_errors=True)
    shutil.copytree(run[0], "run")
    if stopped:
        take_back("run", 2)


def test_every_file_of_a_run_is_tried(run):
    found = {
        str(file.relative_to(run[0])) for file in run[0].rglob("*") if file.is_file() and file.stat().st_size
    }
    assert {name.replace("00000004", "00000002") for name in found} == {*RUN_FILES}


def verb(name, *keys):
    """Without the command's handling of errors."""
    __import__(f"blt.cli.{name}", fromlist=["main"]).main(keys)


@pytest.mark.slow
@pytest.mark.parametrize("file", RUN_FILES)
@settings(max_examples=4)
@given(DAMAGE)
def test_a_run_folder_gives_the_same_or_names_its_damaged_file(run, file, how):
    def report():
        verb("report", "runs=run", "output=report", "formats=[]")
        return Path("report/report.md").read_text()

    def resumed():
        metrics = blt.train(*run[1]).metrics
        return metrics["valid_bpb"], metrics["train_bytes"], commands.weights("run"), scores("run/best")

    readers = [report, *(lambda name=name: scores(f"run/{name}") for name in ("", "best", CHECKPOINT))]
    copied(run)
    expected = [read() for read in readers]
    damage(f"run/{file}", *how)
    for read, result in zip(readers, expected, strict=True):
        same_or_named(f"run/{file}", read, result)
    copied(run, stopped=True)
    if Path("run", file).exists():
        damage(f"run/{file}", *how)
        final = read_json(run[0] / "metrics.json")
        same_or_named(
            f"run/{file}",
            resumed,
            (final["valid_bpb"], final["train_bytes"], commands.weights(run[0]), expected[2]),
        )


def as_a_spreadsheet_saves(text, delimiter, line_end):
    table = io.StringIO()
    rows = [
        [cell.replace(".", ",") if delimiter == ";" else cell for cell in row]
        for row in csv.reader(text.splitlines())
    ]
    csv.writer(table, delimiter=delimiter, lineterminator=line_end).writerows(rows)
    return ("\ufeff" + table.getvalue().rstrip("\r\n")).encode()


def test_a_header_may_be_retyped_in_words():
    Path("metrics.csv").write_text("Step,Train Bytes,loss/My Term\n1,2,3\n")
    assert read_rows(Path("metrics.csv")) == [{"step": 1, "train_bytes": 2, "loss/My Term": 3}]


def test_only_a_cut_excuses_the_last_line_of_the_metrics():
    table = Path("metrics.csv")
    for last in ("2,0.5", "2,0.5,1e-"):
        table.write_text(f"Step, LOSS,lr\n1,2.5,3\n{last}")
        assert read_rows(table) == [{"step": 1, "loss": 2.5, "lr": 3}]
    for last in ("2,x,3", "2,0.5,3,4"):
        table.write_text(f"step,loss,lr\n1,2.5,3\n{last}")
        with pytest.raises(blt.BLTError, match=r"metrics\.csv, line 3"):
            read_rows(table)


@pytest.mark.parametrize(("delimiter", "line_end"), [(",", "\r\n"), (";", "\r")])
def test_a_run_whose_files_were_saved_again_resumes_with_all_its_rows(run, delimiter, line_end):
    copied(run, stopped=True)
    table = Path("run/metrics.csv")
    table.write_bytes(as_a_spreadsheet_saves(table.read_text(), delimiter, line_end))
    assert read_rows(table) == read_rows(run[0] / "metrics.csv")
    for file in Path("run").rglob("*.json"):
        text = (
            json.dumps(read_json(file), indent="\t", sort_keys=True)
            .replace(".0,", ",")
            .replace("\n", line_end)
        )
        file.write_bytes(text.encode("utf-8-sig"))
    blt.train(*run[1])
    assert commands.weights("run") == commands.weights(run[0])
    assert commands.logged("run", "valid_bpb") == commands.logged(run[0], "valid_bpb")


@pytest.mark.parametrize(
    "edit", [lambda text: f"My run\n{text}", lambda text: text.replace("\n2,", "\ntwo,")]
)
def test_a_log_that_cannot_be_read_is_never_written_over(run, edit):
    copied(run, stopped=True)
    Path("run/metrics.csv").write_text(text := edit(Path("run/metrics.csv").read_text()))
    with pytest.raises(blt.BLTError, match=r"run/metrics\.csv, line \d"):
        blt.train(*run[1])
    assert Path("run/metrics.csv").read_text() == text
