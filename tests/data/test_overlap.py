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
from blt.data.config import DataConfig, Source
from blt.data.overlap import without_copies
from tests import commands
from tests.commands import TEXT, read_json, refusal
from tests.data.reading import BUILDER, contents, put

WORDS = sorted({word for word in TEXT.decode().split() if word.isalpha()})


def prose(seed, lines=200):
    rng = random.Random(seed)
    return "".join(" ".join(rng.choices(WORDS, k=10)) + "\n" for _ in range(lines))


def shares(**sources):
    corpora = {name: BUILDER.corpus(source) for name, source in sources.items()}
    data = DataConfig(sources={name: {} for name in sources}, score_copies=True)
    return {name: each.copies.share for name, each in without_copies(corpora, data, Path("cache")).items()}


def scored(source):
    return without_copies({"data": BUILDER.corpus(source)}, DataConfig(), Path("cache"))["data"].scored


def test_a_mixture_of_a_folder_and_one_of_its_files_is_found(caplog):
    caplog.set_level("INFO", "blt")
    for number in range(30):
        put(f"d/{number}.txt", prose(number))
    assert shares(folder=Source("d"), file=Source("d/1.txt"))["file"] > 0.95
    assert "of file is also in the training data (in folder)" in caplog.text


def test_too_little_that_is_no_copy_is_refused():
    put("d/a.txt", prose(0))
    put("d/a copy.txt", prose(0))
    with pytest.raises(ValueError, match=r"too little to score(?s:.*)data.score_copies=true"):
        scored(Source("d"))


@given(
    st.lists(st.tuples(st.integers(9, 20), st.integers(9, 20)), min_size=1, max_size=4),
    st.sampled_from(["\n", "\r\n"]),
)
def test_copied_passages_and_little_else_are_left_out(lengths, line_end):
    copies = [prose(10 + at, lines) for at, (lines, _) in enumerate(lengths)]
    fresh = [prose(20 + at, lines) for at, (_, lines) in enumerate(lengths)]
    put("train.txt", prose(0) + "".join(copies))
    put("valid.txt", "".join(map(str.__add__, copies, fresh)).replace("\n", line_end))
    left = b"|".join(contents(scored(Source("train.txt", "valid.txt")))).decode()
    assert not any(line in left for text in copies for line in text.splitlines())
    lines = [line for text in fresh for line in text.splitlines()]
    assert sum(line not in left for line in lines) <= 4 * len(lengths)


def test_a_copied_pair_is_left_out_whole():
    rows = [json.dumps({"q": prose(n, 2), "a": prose(100 + n, 3)}) for n in range(30)]
    put("train.jsonl", "\n".join(rows[:20]))
    put("valid.jsonl", "\n".join(rows[15:]))
    left = scored(Source("train.jsonl", "valid.jsonl", prompt_column="q", response_column="a"))
    assert [bytes(data[size:]).decode() for data, size in left.documents()] == [
        prose(100 + n, 3) for n in range(20, 30)
    ]


def test_of_a_long_validation_text_with_copies_only_what_was_checked_is_scored(monkeypatch):
    monkeypatch.setattr(overlap, "_CHECKED_BYTES", 1)
    put("train.txt", copied := prose(0, 10_000))
    put("valid.txt", prose(1, 20_000) + copied)
    left = b"|".join(contents(scored(Source("train.txt", "valid.txt")))).decode()
    assert 2**19 < len(left) < 2**20
    assert {*left.splitlines()}.isdisjoint(copied.splitlines())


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


def test_the_built_in_corpus_has_few_copies():
    assert shares(data=Source())["data"] < 0.125


def test_a_run_and_eval_score_what_is_no_copy_and_say_how_much_was(corpus, capsys):
    put("valid/copy.txt", (corpus / "7.txt").read_bytes())
    put("valid/fresh.txt", prose(0, 16))
    keys = ("stage=blt", "patcher=space")
    commands.train(corpus, *keys, "data.valid_path=valid")
    commands.train(corpus, *keys, "data.valid_path=valid/fresh.txt", "run_dir=clean")
    metrics = read_json("run/metrics.json")
    assert metrics["valid_overlap"] == pytest.approx(1000 / (1000 + len(prose(0, 16))))
    assert metrics["valid_bpb"] == read_json("clean/metrics.json")["valid_bpb"]
    assert len({read_json(f"{run}/best/config.json")["best"]["valid_bpb"] for run in ("run", "clean")}) == 1
    capsys.readouterr()
    with mock.patch.object(overlap, "_find", side_effect=AssertionError):
        commands.blt("eval", "checkpoint=run", "output=own.json")
    assert read_json("own.json")["bpb"] == pytest.approx(metrics["valid_bpb"], abs=1e-5)
    assert "is left out of the score" in capsys.readouterr().err
    commands.blt("eval", "checkpoint=run", "data.score_copies=true", "output=all.json")
    assert read_json("all.json")["bytes"] == read_json("own.json")["bytes"] + 1000
    commands.blt(
        "eval", "checkpoint=run", "sets={seen:valid/copy.txt,new:valid/fresh.txt}", "output=named.json"
    )
    assert {name: each["overlap"] for name, each in read_json("named.json")["sets"].items()} == {
        "seen": 1,
        "new": 0,
    }


def test_eval_refuses_data_that_is_no_longer_the_runs(capsys):
    put("a.txt", text := prose(0, 25_000))
    commands.train("a.txt", "patcher=space")
    put("a.txt", text)  # New times, and the same content.
    commands.blt("eval", "checkpoint=run", "max_bytes=2000")
    assert "(held out)" in capsys.readouterr().out
    put("a.txt", f"A new line\n{text}")
    assert "The data is not the run's" in refusal(capsys, "eval", "checkpoint=run")


def test_eval_of_a_model_outside_its_run_asks_for_data(trained, capsys):
    shutil.copytree(trained / "blt/model", "copied")
    assert "Name the text to score with data.path" in refusal(capsys, "eval", "checkpoint=copied")
