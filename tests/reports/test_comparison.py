import pytest

from blt.reports.comparison import Result, as_csv, as_markdown, power_laws, rows_of, scaling_figure


def result(arm, flops, bpb, seed=0):
    metrics = {"total_flops": flops, "valid_bpb": bpb, "flops_per_byte": 1, "parameters": 1, "train_bytes": 1}
    return Result([arm, "data.path=x", f"seed={seed}", f"trainer.max_flops={flops}"], flops, metrics)


def test_seeds_are_averaged_and_three_budgets_give_a_power_law():
    results = [result("model=a", flops, 40 * flops**-0.1) for flops in (1e12, 1e13, 1e14)]
    rows = rows_of([*results, result("+m=$_|<b>$", 1e12, 2.0), result("+m=$_|<b>$", 1e12, 2.2, seed=1)])
    assert (rows[0].bpb, rows[0].bpb_stdev, rows[0].seeds) == pytest.approx((2.1, 0.1414, 2), abs=1e-4)
    assert power_laws(rows) == {"model=a": pytest.approx((40, -0.1))}
    assert r"| +m=\$\_\|\<b\>\$ | 1e+12 | 2.100 ± 0.141 |" in as_markdown(rows)
    assert as_csv(rows).splitlines()[1].startswith("m=")
    scaling_figure(rows).savefig("plot.png")
