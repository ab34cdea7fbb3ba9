"""Held out means held out."""

import json
import random
import shutil
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from blt.data import overlap
from blt.data.config import Source
from blt.data.overlap import with_overlaps
from tests import commands
from tests.commands import TEXT, read_json, refusal
from tests.data.reading import BUILDER, put

WORDS = sorted({word for word in TEXT.decode().split() if word.isalpha()})


def prose(seed, lines=200):
    rng = random.Random(seed)
    return "".join(" ".join(rng.choices(WORDS, k=10)) + "\n" for _ in range(lines))


def shares(**sources):
    corpora = {name: BUILDER.corpus(source) for name, source in sources.items()}
    return {name: each.overlap for name, each in with_overlaps(corpora, Path("cache")).items()}


def test_a_mixture_of_a_folder_and_one_of_its_files_is_warned_of(caplog):
    for number in range(30):
        put(f"d/{number}.txt", prose(number))
    assert shares(folder=Source("d"), file=Source("d/1.txt"))["file"] > 0.95
    assert "of file is also in the training data (in folder)" in caplog.text


def test_a_small_file_beside_its_copy_is_warned_of(caplog):
    put("d/a.txt", prose(0))
    put("d/a copy.txt", prose(0))
    assert shares(data=Source("d"))["data"] > 0.95
    assert "its score is too good" in caplog.text


EDITS = {
    "copy": lambda text: text,
    "line ends": lambda text: text.replace("\n", "\r\n"),
    "case": str.upper,
    "a word in each hundred": lambda text: " ".join(
        word if number % 100 else "other" for number, word in enumerate(text.split(" "))
    ),
}


@given(st.sampled_from(sorted(EDITS)), st.integers(0, 40), st.sampled_from([0, 25, 50, 100]))
def test_the_copied_share_is_measured_whatever_its_shift(edit, shift, percent):
    copied = prose(1, 2 * percent)
    put("train/a.txt", prose(0))
    put("train/b.txt", "x" * shift + EDITS[edit](copied))
    put("valid.txt", copied + prose(2, 200 - 2 * percent))
    assert shares(data=Source("train", "valid.txt"))["data"] == pytest.approx(percent / 100, abs=0.04)


def test_short_rows_are_compared_whole_and_a_template_is_no_copy():
    def share(template, first):
        rows = [json.dumps(template.format(line[:25])) + "\n" for line in prose(0, 400).splitlines()]
        put("train.jsonl", "".join(rows[:300]))
        put("valid.jsonl", "".join(rows[first : first + 100]))
        return shares(data=Source("train.jsonl", "valid.jsonl"))["data"]

    assert share("{}", 250) == pytest.approx(0.5, abs=0.02)
    assert share("Below is an instruction that describes a task. Write a response to it: {}", 300) == 0


def test_documents_of_a_line_are_found_whole():
    put("train.txt", prose(0))
    put("valid.txt", prose(0, 100))
    assert shares(data=Source("train.txt", "valid.txt", documents="line"))["data"] == 1


def test_raw_data_of_few_values_is_no_copy_of_itself():
    put("a.bin", bytes(random.Random(0).choices(range(4), k=200_000)))
    assert shares(data=Source("a.bin", format="raw"))["data"] == 0


def test_the_built_in_corpus_is_not_warned_of(caplog):
    assert shares(data=Source())["data"] < overlap.ORDINARY
    assert "too good" not in caplog.text


def test_a_run_records_the_share_and_later_runs_warn_without_measuring(corpus, capsys):
    shutil.copy(corpus / "7.txt", "valid.txt")
    keys = ("data.valid_path=valid.txt", "patcher=space")
    commands.blt(*commands.training(corpus, *keys))
    assert read_json("run/blt/metrics.json")["valid_overlap"] > 0.9
    capsys.readouterr()
    with mock.patch.object(overlap, "_measure", side_effect=AssertionError):
        commands.blt(*commands.training(corpus, *keys, "run_dir=again"))
        commands.blt("eval", "checkpoint=again")
    assert capsys.readouterr().err.count("its score is too good") == 2


def test_eval_refuses_data_that_is_no_longer_the_runs(capsys):
    put("a.txt", text := prose(0, 25_000))
    commands.train("a.txt", "patcher=space")
    put("a.txt", text)  # New times, and the same content.
    commands.blt("eval", "checkpoint=run", "max_bytes=2000")
    assert "(held out)" in capsys.readouterr().out
    put("a.txt", f"A new line\n{text}")
    assert "The data is not the run's" in refusal(capsys, "eval", "checkpoint=run")


def test_eval_of_a_model_outside_its_run_calls_nothing_held_out(trained, capsys):
    shutil.copytree(trained / "blt/model", "copied")
    commands.blt("eval", "checkpoint=copied", "max_bytes=2000")
    printed = capsys.readouterr()
    assert "held out" not in printed.out
    assert "nothing tells what it was trained on" in printed.err
