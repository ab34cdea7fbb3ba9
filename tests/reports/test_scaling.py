"""The fits, on made-up runs whose law is known."""

import csv
from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from blt.compose import compose
from blt.config.schema import flatten, plain
from blt.reports.comparison import Comparison, Result, arm_names
from blt.reports.run_plots import isoflop_figure, scaling_figure, sweep_figure
from blt.reports.scaling import Point, gaps, scaling_of
from blt.reports.tables import as_csv, as_markdown
from tests.commands import stages

BUDGETS = (2e12, 8e12, 3e13)
FLOOR, EXPONENT = 1.2, 0.25


def law(flops):
    return FLOOR + 0.7 * (flops / 2e12) ** -EXPONENT


def best_size(flops):
    return 3e5 * (flops / 2e12) ** 0.5


def points(rng=None, budgets=BUDGETS, factors=(0.3, 0.6, 1.2, 2.4), seeds=1):
    return [
        Point(
            flops,
            flops,
            best_size(flops) * factor,
            law(flops) + 0.04 * np.log(factor) ** 2 + (rng.normal(0, 0.004) if rng else 0),
        )
        for flops, factor, _ in product(budgets, factors, range(seeds))
    ]


def test_without_noise_the_fit_is_the_truth():
    found = scaling_of(points())
    assert [each.size for each in found.fit.optima] == pytest.approx([*map(best_size, BUDGETS)])
    assert found.fit.law == pytest.approx((FLOOR, 0.7, EXPONENT, 2e12), abs=1e-3)
    assert found.predicted(1e14) == pytest.approx([law(1e14)] * 3, abs=1e-3)
    assert not any(each.is_at_edge for each in found.fit.optima)


@pytest.mark.parametrize("factors", [(0.1, 0.2, 0.4), (2, 4, 8), (0.5, 1)])
def test_a_best_size_that_is_not_bracketed_is_marked(factors):
    (best,) = scaling_of(points(budgets=BUDGETS[:1], factors=factors)).fit.optima
    assert best.is_at_edge
    assert best.size / 3e5 == pytest.approx(min(factors, key=lambda each: abs(np.log(each))))


@pytest.mark.parametrize(
    ("sizes", "scores"),
    [((1, 2, 4), (2.05, 2, 4.5)), ((1, 1.02, 4), (2.03, 2, 2.02)), ((1, 2, 4, 8), (2.02, 2, 2.15, 2.16))],
)
def test_a_parabola_that_strays_from_the_runs_gives_way_to_the_best_of_them(sizes, scores):
    (best,) = scaling_of([Point(1, 1, *each) for each in zip(sizes, scores, strict=True)]).fit.optima
    assert best == pytest.approx((1, sizes[1], 2, False, False))


def comparison_of(*commands):
    results = []
    for keys in commands:
        config = stages(*keys)[-1]
        size = config.model.flops_per_byte(5)
        metrics = {"valid_bpb": 2, "total_flops": config.trainer.max_flops or size, "flops_per_byte": size}
        metrics |= dict.fromkeys(("parameters", "train_bytes", "train_seconds"), 1)
        results.append(Result(keys, dict(flatten(plain(config))), metrics, []))
    return Comparison(results, arm_names(results), compose("report", []).values["size_keys"])


def test_sizes_are_one_family_however_they_were_named_but_only_at_equal_flops():
    points = ("study.point=[2e12,32]", "study.point=[8e12,64]")
    study = comparison_of(*product(["experiment=cpu/scaling"], ("arm=blt_space", "arm=bpe"), points))
    assert [*study.scalings] == ["arm=blt_space", "arm=bpe"]
    presets = ("model=byte_micro", "model=byte_tiny")
    assert len(comparison_of(*product(presets, ["trainer.max_flops=1e12"])).scalings) == 1
    assert len(comparison_of(*product(presets, ["trainer.max_steps=9"])).scalings) == 2


def test_a_precision_that_follows_from_the_width_splits_no_family():
    def families(*typed):
        results = comparison_of(
            *product(("model=byte_micro", "model=byte_tiny"), ["trainer.max_flops=1e12"])
        ).results
        wide = replace(results[1], settings=results[1].settings | {"trainer.precision": "bf16"})
        results = [results[0], replace(wide, overrides=[*wide.overrides, *typed])]
        return len(
            Comparison(results, arm_names(results), ["width", "layers", "heads", "ffn_width"]).scalings
        )

    assert (families(), families("trainer.precision=bf16")) == (1, 2)


def test_runs_that_the_fit_uses_up_give_no_intervals():
    assert scaling_of(points(factors=(0.5, 1, 2))).predicted(1e14).low is None


@pytest.mark.slow
@pytest.mark.parametrize(
    "design",
    [
        {},
        {"factors": (1,), "seeds": 3},
        {"factors": (1,), "budgets": tuple(2e12 * 2.0**each for each in range(6))},
    ],
    ids=["sizes", "seeds", "budgets"],
)
def test_the_intervals_hold_the_truth_nine_times_in_ten(design):
    held, earlier = Counter(), scaling_of(points(np.random.default_rng(100), **design), 100)
    for trial in range(100):
        found = scaling_of(points(np.random.default_rng(trial), **design), trial)
        checks = {
            "floor": (found.of_law("floor"), FLOOR),
            "exponent": (found.of_law("exponent"), EXPONENT),
            "prediction": (found.predicted(1e14), law(1e14)),
            "best score": (found.of_optimum(0, "bpb"), law(2e12)),
            "change of a gap": (gaps(found, earlier)[-1], 0),
            **({} if design else {"best size": (found.of_optimum(0, "size"), best_size(2e12))}),
        }
        held.update({name: each.low <= truth <= each.high for name, (each, truth) in checks.items()})
        earlier = found
    assert all(80 <= count <= 98 for count in held.values()), held


def test_a_study_gets_its_families_frontier_gaps_and_figures():
    results = []
    for arm, worse in (("a", lambda flops: 0), ("b", lambda flops: 0.1 - flops / 2e14)):
        for point, width in zip(points(np.random.default_rng(0)), [16, 32, 64, 128] * 3, strict=True):
            settings = {"arm_of": arm, "model.width": width, "trainer.max_flops": point.flops}
            metrics = {
                "valid_bpb": point.bpb + worse(point.flops),
                "total_flops": point.flops,
                "flops_per_byte": point.size,
            }
            metrics |= dict.fromkeys(("parameters", "train_bytes", "train_seconds"), 1)
            results.append(Result([f"arm={arm}", f"model.width={width}"], settings, metrics, []))
    comparison = Comparison(results, arm_names(results), ["width"])
    assert [row.family for row in comparison.frontier] == ["arm=a", "arm=a", "arm=b"]
    text = as_markdown(comparison, predict=1e14)
    assert "Bits per byte above arm=b:" in text
    assert "| arm=a | 2e+12 | 3e+13 | -0.090 (" in text
    assert "edge" not in text
    row = next(csv.DictReader(as_csv({"valid": comparison}).splitlines()))
    assert float(row["best_bpb_low"]) < law(2e12) < float(row["best_bpb_high"])
    assert float(row["exponent_low"]) < float(row["exponent"]) < float(row["exponent_high"])
    for name, draw in (("isoflop", isoflop_figure), ("scaling", scaling_figure), ("sweep", sweep_figure)):
        draw(comparison).savefig(f"{name}.png")

    narrow = [each for each in results if each.settings["model.width"] < 128]
    assert "the best model.width, 64, is at the edge of its sweep" in as_markdown(
        Comparison(narrow, arm_names(narrow))
    )
