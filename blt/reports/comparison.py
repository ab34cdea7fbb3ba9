"""Compares finished runs: a table, and a power law for each arm."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from math import exp, log
from statistics import linear_regression, mean, stdev
from typing import Any

from blt.reports.arms import Result

_BUDGETS_FOR_A_FIT = 3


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
    train_seconds: float  # Of the last stage's steps.


def rows_of(results: Sequence[Result], arms: Sequence[str]) -> list[Row]:
    """One for each arm and budget, of finished runs."""
    groups = defaultdict(list)
    for result, arm in zip(results, arms, strict=True):
        if result.metrics:
            groups[arm, result.budget].append(result.metrics)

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
            train_seconds=average("train_seconds"),
        )

    return [row(arm, runs) for (arm, _), runs in sorted(groups.items())]


def power_laws(rows: Sequence[Row]) -> dict[str, tuple[float, float]]:
    """(a, b) of bpb = a · FLOPs^b, for each arm with enough budgets."""
    laws = {}
    for arm, points in by_arm(rows).items():
        if len({f"{row.total_flops:.2g}" for row in points}) >= _BUDGETS_FOR_A_FIT:
            slope, intercept = linear_regression(
                [log(row.total_flops or 1) for row in points], [log(row.bpb) for row in points]
            )
            laws[arm] = exp(intercept), slope
    return laws


def by_arm(rows: Sequence[Row]) -> dict[str, list[Row]]:
    arms = defaultdict(list)
    for row in rows:
        if row.total_flops:
            arms[row.arm].append(row)
    return arms


def escaped(text: str) -> str:
    """For Markdown."""
    return re.sub(r"([\\`*_|<>\[\]$&])", r"\\\1", text)


def as_markdown(rows: Sequence[Row]) -> str:
    def figure(value: float | None, digits: int) -> str:
        return "unknown" if value is None else f"{value:.{digits}g}"

    lines = [
        "| Arm | FLOPs | Bits per byte | Seeds | Patch size | Forward FLOPs per byte | Parameters | Bytes | Seconds |",
        "|---|--:|--:|--:|--:|--:|--:|--:|--:|",
    ]
    for row in rows:
        spread = "" if row.bpb_stdev is None else f" ± {row.bpb_stdev:.3f}"
        size = f"{row.patch_size:.2f}" if row.patch_size else ""
        lines.append(
            f"| {escaped(row.arm)} | {figure(row.total_flops, 2)} | {row.bpb:.3f}{spread} | {row.seeds} | {size} "
            f"| {figure(row.flops_per_byte, 3)} | {row.parameters:,} | {row.train_bytes:,.0f} | {row.train_seconds:,.0f} |"
        )
    fits = [
        f"- {escaped(arm)}: bits per byte = {a:.3g} · FLOPs^{b:.4f}"
        for arm, (a, b) in power_laws(rows).items()
    ]
    return "\n".join([*lines, "", *fits]).rstrip() + "\n"


def as_csv(tables: Mapping[str, Sequence[Row]]) -> str:
    """`tables` has the rows for each validation set."""
    table = io.StringIO()
    writer = csv.DictWriter(table, [*(each.name for each in fields(Row)), "validation"], lineterminator="\n")
    writer.writeheader()
    # A spreadsheet would take Hydra's leading + for a formula.
    for name, rows in tables.items():
        writer.writerows(
            asdict(row) | {"arm": row.arm.lstrip("+=-@"), "validation": name.lstrip("+=-@")} for row in rows
        )
    return table.getvalue()
