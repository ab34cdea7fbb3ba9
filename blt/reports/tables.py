"""A report's tables, as Markdown and CSV."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

from blt.io.console import in_markdown
from blt.models.label_head import LABEL_SCORES
from blt.reports.comparison import Comparison, Row
from blt.reports.scaling import Estimate, gaps

_OF_A_LAW = ("floor", "excess", "exponent")


def _table(header: Sequence[str], rows: Iterable[Sequence[object]], title: str = "") -> list[str]:
    """Empty if it has no rows. The first cell of each is a name."""
    lines = ["| " + " | ".join([in_markdown(str(name)), *map(str, cells)]) + " |" for name, *cells in rows]
    top = [*[title, ""] * bool(title), f"| {' | '.join(header)} |", "|---|" + "--:|" * (len(header) - 1)]
    return [*top, *lines, ""] if lines else []


def _figure(value: float | None, digits: int) -> str:
    return "unknown" if value is None else f"{value:.{digits}g}"


def _shown(estimate: Estimate, style: str = ".3f") -> str:
    value, low, high = estimate
    return format(value, style) + ("" if low is None else f" ({low:{style}} to {high:{style}})")


def as_markdown(comparison: Comparison, predict: float | None = None) -> str:
    rows = comparison.rows
    header = (
        "Arm",
        "FLOPs",
        "Bits per byte",
        "Seeds",
        "Patch size",
        "Forward FLOPs per byte",
        "Parameters",
        "Bytes",
        "Seconds",
    )
    lines = _table(header, map(_cells, rows))
    lines += _table(
        ("Arm", *(name[0].upper() + name[1:] for name in LABEL_SCORES.values())),
        ((row.arm, *(f"{each:.3f}" for each in row.labels.values())) for row in rows if row.labels),
    )
    fits = fits_as_markdown(comparison, predict)
    lines += [
        *fits,
        *["Brackets hold 90% bootstrap intervals.", ""]
        * any(each.resampled for each in comparison.scalings.values())
        * bool(fits),
    ]
    lines += [
        f"- {in_markdown(line.label)}: the best {in_markdown(str(comparison.key))}, {line.best:g}, "
        "is at the edge of its sweep."
        for line in comparison.sweep
        if line.is_at_edge
    ]
    return "\n".join(lines).rstrip() + "\n"


def _cells(row: Row) -> tuple[object, ...]:
    score = f"{row.bpb:.3f}" + ("" if row.bpb_stdev is None else f" ± {row.bpb_stdev:.3f}")
    size = f"{row.patch_size:.2f}" if row.patch_size else ""
    counts = (f"{each:,.0f}" for each in (row.parameters, row.train_bytes, row.train_seconds))
    return (
        row.arm,
        _figure(row.total_flops, 2),
        score,
        row.seeds,
        size,
        _figure(row.flops_per_byte, 3),
        *counts,
    )


def fits_as_markdown(comparison: Comparison, predict: float | None) -> list[str]:
    scalings = comparison.scalings
    optima = (
        (
            family,
            f"{best.flops:.2g}",
            _shown(own.of_optimum(index, "size"), ".3g")
            + (", at the edge" if best.is_at_edge else ", as measured" * (not best.is_fitted)),
            _shown(own.of_optimum(index, "bpb")),
        )
        for family, own in scalings.items()
        for index, best in enumerate(own.fit.optima)
        if comparison.has_sizes(family)
    )
    laws = (
        (
            family + ", through an edge" * any(each.is_at_edge for each in own.fit.optima),
            *(_shown(own.of_law(each)) for each in _OF_A_LAW),
            f"{own.fit.law.reference:.1g}",
            *([_shown(own.predicted(predict))] if predict else []),
        )
        for family, own in scalings.items()
        if own.fit.law
    )
    lines = _table(
        ("Family", "FLOPs", "Forward FLOPs per byte", "Bits per byte"),
        optima,
        "The best size at each budget:",
    )
    lines += _table(
        ("Family", "Floor", "Excess", "Exponent", "Reference", *([f"At {predict:.2g}"] if predict else [])),
        laws,
        "Bits per byte = floor + excess · (FLOPs / reference) ^ −exponent:",
    )
    if len(scalings) > 1 and len({row.budget for row in comparison.rows}) > 1:
        lines += _table(
            ("Arm", "FLOPs", "Bits per byte"),
            ((row.arm, f"{row.total_flops:.2g}", f"{row.bpb:.3f}") for row in comparison.frontier),
            "The frontier, where no other run does better with as few FLOPs:",
        )
        leader = comparison.frontier[-1].family
        found = (
            (family, gaps(own, scalings[leader])) for family, own in scalings.items() if family != leader
        )
        lines += _table(
            ("Family", "From", "To", "Gap at first", "Gap at last", "Change"),
            (
                (family, *(f"{each:.2g}" for each in gap[:2]), *(_shown(each, "+.3f") for each in gap[2:]))
                for family, gap in found
                if gap
            ),
            f"Bits per byte above {in_markdown(leader)}:",
        )
    return lines


def as_csv(comparisons: Mapping[str, Comparison]) -> str:
    """By validation set. Each row also has the fits of its family, at its budget."""
    lines = [
        _line(row, comparison, name) for name, comparison in comparisons.items() for row in comparison.rows
    ]
    table = io.StringIO()
    writer = csv.DictWriter(
        table, list(dict.fromkeys(key for line in lines for key in line)), lineterminator="\n"
    )
    writer.writeheader()
    writer.writerows(lines)
    return table.getvalue()


def _line(row: Row, comparison: Comparison, validation: str) -> dict[str, Any]:
    own = {
        each.name: getattr(row, each.name)
        for each in fields(Row)
        if each.name not in ("labels", "budget", "family")
    }
    line = own | {
        "validation": validation,
        **row.labels,
        "family": row.family,
        "on_frontier": row in comparison.frontier,
    }
    estimates: dict[str, Estimate] = {}
    if scaling := comparison.scalings.get(row.family):
        if comparison.has_sizes(row.family):
            index = scaling.budgets.index(row.budget)
            line["best_at_edge"] = scaling.fit.optima[index].is_at_edge
            estimates |= {
                "best_flops_per_byte": scaling.of_optimum(index, "size"),
                "best_bpb": scaling.of_optimum(index, "bpb"),
            }
        if scaling.fit.law:
            line["reference_flops"] = scaling.fit.law.reference
            estimates |= {each: scaling.of_law(each) for each in _OF_A_LAW}
    for name, estimate in estimates.items():
        line |= dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))
    # A spreadsheet would take Hydra's leading + for a formula.
    return {key: value.lstrip("+=-@") if isinstance(value, str) else value for key, value in line.items()}
