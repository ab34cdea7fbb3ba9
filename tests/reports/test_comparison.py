import csv
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from blt.reports.comparison import Comparison, Result, arm_names, swept_key
from blt.reports.run_plots import curves_figure, ranking_figure, scaling_figure, sweep_figure
from blt.reports.tables import as_csv, as_markdown
from tests import commands, zoo


def result(overrides, flops=1e12, bpb=2.0, seed=0, **settings):
    metrics = {"total_flops": flops, "valid_bpb": bpb, "flops_per_byte": 1, "parameters": 1, "train_bytes": 1}
    metrics["train_seconds"] = 7 + 2 * seed
    settings |= {"seed": seed, "trainer.max_flops": flops, "trainer.max_steps": 9}
    curves = [{"train_bytes": size, "bpb": bpb + 1 / size, "valid_bpb": bpb} for size in (1, 2)]
    return Result(
        [*overrides, "data.path=x", f"seed={seed}", f"trainer.max_flops={flops}"], settings, metrics, curves
    )


def test_seeds_are_averaged_and_three_budgets_give_a_power_law():
    results = [result(["model=a"], flops, 40 * flops**-0.1, size=1) for flops in (1e12, 1e13, 1e14)]
    results += [result(["+m=$_|<b>$"], 1e12, bpb, seed, size=2) for seed, bpb in enumerate((2.0, 2.2))]
    rows = (comparison := Comparison(results, arm_names(results))).rows
    assert (rows[0].bpb, rows[0].bpb_stdev, rows[0].seeds) == pytest.approx((2.1, 0.1414, 2), abs=1e-4)
    assert comparison.scalings["model=a"].fit.law == pytest.approx((0, 40 * 1e12**-0.1, 0.1, 1e12), abs=1e-3)
    assert r"| +m=\$\_\|\<b\>\$ | 1e+12 | 2.100 ± 0.141 |" in as_markdown(comparison)
    assert as_markdown(comparison).splitlines()[2].endswith("| 8 |")
    assert as_csv({"valid.txt": comparison}).splitlines()[1].startswith("m=")
    scaling_figure(comparison).savefig("plot.png")


def test_equal_overrides_with_other_settings_are_two_arms_and_the_reverse_one():
    edited = [result(["experiment=mine"], layers=layers, width=8) for layers in (2, 3)]
    assert arm_names(edited) == ["layers=2", "layers=3"]
    assert (
        arm_names([result(["run_dir=a", "trainer.devices=2"], width=8), result(["width=8"], width=8)])
        == ["base"] * 2
    )


def test_a_sweep_is_plotted_against_its_value():
    results = [
        result([f"lr={lr}", f"name={name}"], bpb=lr, lr=lr, name=name)
        for lr in (0.1, 0.01, 1)
        for name in "ab"
    ]
    assert swept_key(results) == "lr"
    (axes,) = sweep_figure(Comparison(results, arm_names(results))).axes
    assert (axes.get_xlabel(), axes.get_xscale()) == ("lr", "log")
    assert axes.get_legend_handles_labels()[1] == ["best, at the edge"] * 2 + ["name=a", "name=b"]
    assert [list(each[0].get_xdata()) for each in axes.containers] == [[0.01, 0.1, 1]] * 2


@pytest.mark.slow
def test_long_names_stay_within_the_picture_and_control_codes_are_escaped():
    values = [f"/a/very/long/{'path/' * 30}{name}\x1b[2J" for name in "ab"]
    results = [
        result([f"key{n}={value}" for n in range(6)], **{f"key{n}": value for n in range(6)})
        for value in values
    ]
    arms = arm_names(results)
    rows = (comparison := Comparison(results, arms)).rows
    assert len(rows) == 2
    assert "\x1b" not in as_csv({"valid.txt": comparison}) + as_markdown(comparison)
    for figure in (scaling_figure(comparison), curves_figure(results, arms), ranking_figure(rows)):
        figure.draw_without_rendering()
        drawn, page = figure.get_tightbbox(), figure.bbox_inches.padded(0.01)
        assert page.contains(*drawn.min)
        assert page.contains(*drawn.max)


def test_a_run_that_was_resumed_at_another_rate_is_an_arm_of_its_own(trained):
    for name in ("steady", "changed"):
        shutil.copytree(trained / "blt", f"runs/{name}")
    changes = [{"step": 10, "key": "optimizer.lr", "was": 0.1, "now": 0.003}]
    commands.edit_json("runs/changed/run.json", {"changes": changes})
    commands.blt("report", "runs=runs", "output=report", "formats=[png]")
    arms = [row["arm"] for row in csv.DictReader(Path("report/report.csv").read_text().splitlines())]
    assert arms == ["base", "earlier=optimizer.lr:0.1@50%"]


def test_a_report_draws_unfinished_runs_and_tabulates_the_finished(trained, capsys):
    for name in ("done", "going"):
        shutil.copytree(trained, f"runs/{name}")
    Path("runs/going/blt/metrics.json").unlink()
    commands.blt("report", "runs=runs/going", "output=early")
    assert sorted(file.name for file in Path("early").iterdir()) == ["curves.pdf", "curves.png", "curves.svg"]
    commands.blt("report", "runs=runs", "output=report", "formats=[png]")
    assert "1 of 2 runs have not finished" in capsys.readouterr().err
    assert [row["seeds"] for row in csv.DictReader(Path("report/report.csv").read_text().splitlines())] == [
        "1"
    ]


@pytest.mark.slow
def test_runs_are_compared_by_what_they_validated_on_and_not_by_its_name(corpus, capsys):
    for name, text in (("en", zoo.PROSE), ("ru", "другой текст ".encode() * 20), ("moved", zoo.PROSE)):
        Path(name).mkdir()
        Path(name, "valid.txt").write_bytes(text)
        keys = ("stage=blt", "patcher=space", "trainer.max_steps=1", f"seed={len(name)}")
        commands.train(corpus, *keys, f"data.valid_path={name}/valid.txt", f"run_dir=runs/{name}")
    shutil.copytree("runs/en", "runs/backup")
    commands.blt("report", "runs=runs", "output=report", "formats=[png]")
    rows = list(csv.DictReader(Path("report/report.csv").read_text().splitlines()))
    assert [(row["validation"].split()[0], row["seeds"]) for row in rows] == [
        ("en/valid.txt", "2"),
        ("ru/valid.txt", "1"),
    ]
    assert "## 2. Validated on ru/valid.txt" in capsys.readouterr().out
    assert Path("report/curves-2.png").exists()


def test_naming_arms_reads_each_runs_settings_a_fixed_number_of_times():
    class Counted(dict):
        reads = 0

        def items(self):
            Counted.reads += 1
            return super().items()

    results = [result([f"lr={n}"], lr=n) for n in range(100)]
    names = arm_names([replace(each, settings=Counted(each.settings)) for each in results])
    assert (names, Counted.reads) == ([f"lr={n}" for n in range(100)], 100)
