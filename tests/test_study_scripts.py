import gzip
import itertools
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from blt.models.build import skeleton
from tests import simulated_gpu
from tests.commands import ROOT, TEXT, read_json, stages

LONG = "It was a dark night. " * 60


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")


def novels(*options):
    command = [sys.executable, ROOT / "benchmarks/novels.py", ".", "out", "--list=list.csv", *options]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_novels_are_chapters_without_their_markup():
    chapter = "<div type='chapter'><head>I.</head><p>A <hi>very</hi>\n  long—<pb/>day.</p>"
    chapter += f"<quote><l>{LONG}</l></quote></div>"
    body = (
        f"<div type='titlepage'><p>{LONG}</p></div><div type='group'><div type='chapter'/>{chapter * 3}</div>"
    )
    Path("level1").mkdir()
    Path("level1/a.xml").write_text(
        f"<TEI xmlns='http://www.tei-c.org/ns/1.0'><text><body>{body}</body></text></TEI>", "utf-8"
    )
    Path("list.csv").write_text("novel,split,chapters\na,valid,2\n")
    text = f"I.\n\nA very long—day.\n\n{LONG.strip()}\n"
    for options, expected in (((), text), (("--no-spaces",), text.replace(" ", ""))):
        assert novels(*options).returncode == 0
        rows = map(json.loads, gzip.decompress(Path("out/valid.jsonl.gz").read_bytes()).splitlines())
        assert list(rows) == [{"id": f"a/{number}", "text": expected} for number in (1, 2)]
    for row, cause in (("a,valid,4", "has 3 chapters"), ("b,valid,1", "Cannot read")):
        Path("list.csv").write_text(f"novel,split,chapters\n{row}\n")
        assert cause in novels().stderr


def test_ppmd_gains_from_its_priming_and_nothing_on_noise():
    from ppmd import primed_bits_per_byte

    train, valid = TEXT[:40000], TEXT[40000:45000]
    assert primed_bits_per_byte(train, valid, 6) < primed_bits_per_byte(b"", valid, 6) - 0.3
    assert primed_bits_per_byte(train, random.Random(0).randbytes(5000), 6) > 8


@pytest.mark.slow
def test_the_script_for_large_models_reports_rates_and_a_profile(corpus, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")  # Compiling has tests of its own.
    options = ["--models=blt_smoke", f"--data={corpus}", "--output=result.json"]
    subprocess.run([sys.executable, ROOT / "benchmarks/utilisation.py", *options], check=True)
    result = json.loads(Path("result.json").read_text())["blt_smoke"]["plain"]
    assert 0 < result["utilisation"] < 1
    times = result["milliseconds_of_a_step"]
    whole = times.pop("all")
    assert 0 < times["aten::mm"] < sum(times.values()) <= whole


@pytest.mark.slow
def test_the_count_of_a_gpu_step_has_the_models_flops_and_the_updates_bytes():
    if obstacle := simulated_gpu.obstacle():
        pytest.skip(obstacle)
    keys = ["model=byte_micro", "stage=baseline", "model.layers=1"]
    options = ["--listed=99", "--output=result.json", "--keys", *keys]
    subprocess.run([sys.executable, ROOT / "benchmarks/gpu_step.py", *options], check=True)
    eager, compiled = read_json("result.json").values()
    config = stages(*keys)[-1].model
    assert (
        eager["tflop"]
        == compiled["tflop"]
        == pytest.approx(3 * 131072 * config.flops_per_byte(1) / 1e12, rel=0.1)
    )
    assert compiled["largest"]["mm"] == pytest.approx(eager["largest"]["mm"])
    (update,) = (each for name, each in compiled["largest"].items() if "lerp" in name)
    size = sum(weight.nbytes for weight in skeleton(config).parameters()) / 1e9
    assert update["gb"] == pytest.approx(eager["largest"]["_fused_adamw_"]["gb"], rel=0.01)
    assert update["gb"] == pytest.approx(7 * size, rel=0.01)
    assert compiled["gb"] < eager["gb"]


def test_spelling_exercises_are_solved_and_hold_no_tested_word():
    from spelling import SHARES, documents, solved

    for seed, task in itertools.product(range(10), SHARES):
        *inputs, label = solved(task, "banner", random.Random(seed))
        expected = {
            "spell": lambda _: "b a n n e r",
            "spell_inverse": lambda _: "banner",
            "contains_char": lambda a, word: "Yes" if a in word else "No",
            "ins_char": lambda a, b, word: "".join(c + a * (c == b) for c in word),
            "del_char": lambda a, word: "".join(c for c in word if c != a),
            "sub_char": lambda a, b, word: "".join(b if c == a else c for c in word),
            "swap_char": lambda a, b, word: "".join({a: b, b: a}.get(c, c) for c in word),
        }
        assert label == expected[task](*inputs)
    text = "".join(itertools.islice(documents(["tested", "banner"], {"tested"}, random.Random(0)), 50))
    assert ("banner" in text, "tested" in text, "t e s t e d" in text) == (True, False, False)


def test_prompts_are_cut_inside_words():
    from conversion import cut_words

    items = [*cut_words(TEXT[:20000], 50)]
    assert len(items) == 50
    for prompt, rest in items:
        assert (prompt[-1:] + rest).isalpha()
        assert len(rest) > 0
        assert re.search(re.escape(prompt + rest) + rb"[^A-Za-z]", TEXT)


def test_the_scaling_studys_table_brackets_each_best_size_and_gives_the_prediction_in_the_docs():
    import scaling

    _, *lines = (tuple(line.split(",")) for line in scaling.TABLE.read_text().splitlines())
    fits = scaling.comparison_of([line for line in lines if float(line[1]) < 1e14]).scalings
    assert [[best.is_fitted for best in each.fit.optima] for each in fits.values()] == [[True] * 3] * 4
    predicted = fits["arm=blt_space"].predicted(1e14).value
    assert f"predicts **{predicted:.3f}**" in (ROOT / "docs/results.md").read_text("utf-8")
