"""Compares finished runs: a table, and bits per byte against FLOPs."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from math import exp, log
from statistics import linear_regression, mean, stdev
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure

from blt.legible import legible
from blt.reports.figures import literal

# Runs that differ only in these are the same arm of a study.
_NOT_AN_ARM = {"seed", "run_dir", "cache_dir", "trainer.max_flops", "trainer.max_steps"}
_BUDGETS_FOR_A_FIT = 3


class Result(NamedTuple):
    overrides: Sequence[str]
    budget: float  # max_flops, or else max_steps
    metrics: dict[str, Any]


@dataclass(frozen=True)
class Row:
    arm: str
    total_flops: float | None  # None where a user's model does not count its FLOPs.
    bpb: float
    bpb_stdev: float | None
    seeds: int
    patch_size: float | None
    flops_per_byte: float | None
    parameters: int
    train_bytes: float


def rows_of(results: Sequence[Result]) -> list[Row]:
    """One for each arm and budget. An arm is named by the overrides that not all runs share."""
    shared = set.intersection(*(set(result.overrides) for result in results))
    groups = defaultdict(list)
    for result in results:
        own = [
            each
            for each in result.overrides
            if each not in shared and each.partition("=")[0] not in _NOT_AN_ARM
        ]
        groups[" ".join(own) or "base", result.budget].append(result.metrics)

    def row(arm: str, runs: list[dict[str, Any]]) -> Row:
        def average(key: str) -> float:
            return float(mean(run[key] for run in runs))

        return Row(
            arm=arm,
            total_flops=None if runs[0]["total_flops"] is None else average("total_flops"),
            bpb=average("valid_bpb"),
            bpb_stdev=stdev(run["valid_bpb"] for run in runs) if len(runs) > 1 else None,
            seeds=len(runs),
            patch_size=average("patch_size") if "patch_size" in runs[0] else None,
            flops_per_byte=None if runs[0]["flops_per_byte"] is None else average("flops_per_byte"),
            parameters=runs[0]["parameters"],
            train_bytes=average("train_bytes"),
        )

    return [row(arm, runs) for (arm, _), runs in sorted(groups.items())]


def power_laws(rows: Sequence[Row]) -> dict[str, tuple[float, float]]:
    """(a, b) of bpb = a · FLOPs^b, for each arm with enough budgets."""
    laws = {}
    for arm, points in _by_arm(rows).items():
        if len({f"{row.total_flops:.2g}" for row in points}) >= _BUDGETS_FOR_A_FIT:
            slope, intercept = linear_regression(
                [log(row.total_flops or 1) for row in points], [log(row.bpb) for row in points]
            )
            laws[arm] = exp(intercept), slope
    return laws


def _by_arm(rows: Sequence[Row]) -> dict[str, list[Row]]:
    rows = [row for row in rows if row.total_flops]
    return {arm: [row for row in rows if row.arm == arm] for arm in dict.fromkeys(row.arm for row in rows)}


def as_markdown(rows: Sequence[Row]) -> str:
    def name(arm: str) -> str:
        return re.sub(r"([\\`*_|<>\[\]$&])", r"\\\1", legible(arm.encode()))

    def figure(value: float | None, digits: int) -> str:
        return "unknown" if value is None else f"{value:.{digits}g}"

    lines = [
        "| Arm | FLOPs | Bits per byte | Seeds | Patch size | Forward FLOPs per byte | Parameters | Bytes |",
        "|---|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        spread = "" if row.bpb_stdev is None else f" ± {row.bpb_stdev:.3f}"
        size = f"{row.patch_size:.2f}" if row.patch_size else ""
        lines.append(
            f"| {name(row.arm)} | {figure(row.total_flops, 2)} | {row.bpb:.3f}{spread} | {row.seeds} | {size} "
            f"| {figure(row.flops_per_byte, 3)} | {row.parameters:,} | {row.train_bytes:,.0f} |"
        )
    fits = [
        f"- {name(arm)}: bits per byte = {a:.3g} · FLOPs^{b:.4f}" for arm, (a, b) in power_laws(rows).items()
    ]
    return "\n".join([*lines, "", *fits]).rstrip() + "\n"


def as_csv(rows: Sequence[Row]) -> str:
    table = io.StringIO()
    writer = csv.DictWriter(table, list(asdict(rows[0])), lineterminator="\n")
    writer.writeheader()
    # A spreadsheet would take Hydra's leading + for a formula.
    writer.writerows(asdict(row) | {"arm": row.arm.lstrip("+=-@")} for row in rows)
    return table.getvalue()


def scaling_figure(rows: Sequence[Row]) -> Figure:
    figure = Figure((8, 4.4), layout="constrained")
    axes, laws = figure.subplots(), power_laws(rows)
    for index, (arm, points) in enumerate(_by_arm(rows).items()):
        flops, colour = np.array([row.total_flops for row in points]), f"C{index}"
        spread = [row.bpb_stdev or 0 for row in points]
        style = "o" if arm in laws else "o-"
        axes.errorbar(
            flops, [row.bpb for row in points], spread, fmt=style, color=colour, capsize=3, label=literal(arm)
        )
        if arm in laws:
            axes.plot(flops, laws[arm][0] * flops ** laws[arm][1], color=colour, linewidth=1)
    axes.set(xscale="log", xlabel="training FLOPs", ylabel="held-out bits per byte")
    axes.grid(alpha=0.3, which="both")
    figure.legend(loc="outside right upper", frameon=False)
    return figure
