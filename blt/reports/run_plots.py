"""The pictures of a report: curves, and final scores against FLOPs, size, a swept value or the arm."""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, cycle, product
from statistics import mean, stdev
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from blt.reports.comparison import Comparison, Result, Row
from blt.reports.patch_figures import literal

_WIDTH = 9
_BPB = "held-out bits per byte"


def _label(arm: str, width: int = 100) -> str:
    """A preset's name says enough."""
    short = re.sub(r"(?<!\S)(arm|model|patcher|experiment)=", "", arm)
    return literal("\n".join(textwrap.wrap(short, width)))


def _styles() -> Iterator[dict[str, Any]]:
    """They differ in print without colour too."""
    return ({"color": f"C{index % 10}", "marker": "os^Dv<>"[index % 7]} for index in count())


def _figure(labels: Sequence[str]) -> Figure:
    """With room below for a legend of these."""
    lines = sum(label.count("\n") + 1 for label in set(labels)) / _columns(labels)
    return Figure((_WIDTH, 4.4 + 0.24 * lines), layout="constrained")


def _columns(labels: Iterable[str]) -> int:
    return max(min(100 // (max(map(len, labels), default=0) + 8), 5), 1)


def _finish(figure: Figure, *panels: Axes) -> Figure:
    for each in figure.axes:
        each.grid(alpha=0.3, which="both")
    entries = {
        label: handle
        for axes in panels
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if entries.keys() - {"base"}:
        figure.legend(
            entries.values(), entries, loc="outside lower left", frameon=False, ncols=_columns(entries)
        )
    return figure


def curves_figure(results: Sequence[Result], arms: Sequence[str]) -> Figure:
    """Training and validation bits per byte against the bytes read. Seeds of one arm share a colour."""
    labels = [
        _label(arm + " (unfinished)" * (result.metrics is None))
        for result, arm in zip(results, arms, strict=True)
    ]
    figure = _figure(labels)
    panels = figure.subplots(1, 2, sharex=True, sharey=True)
    styles = dict(zip(sorted(set(labels)), cycle(product(("-", "--", ":"), range(10)))))
    shown, later = set(), []
    for result, label in zip(results, labels, strict=True):
        line, colour = styles[label]
        for axes, key, marker in zip(panels, ("bpb", "valid_bpb"), ("", "o"), strict=True):
            points = [
                (row["train_bytes"] / 1e6, row[key])
                for row in result.curves
                if {key, "train_bytes"} <= row.keys()
            ]
            name = label if key == "bpb" and label not in shown else None
            axes.plot(
                *np.reshape(points, (-1, 2)).T,
                ls=line,
                marker=marker,
                ms=3,
                lw=1.2,
                c=f"C{colour}",
                label=name,
            )
            later += [value for _, value in points[len(points) // 10 if key == "bpb" else 0 :]]
        shown.add(label)
    panels[0].set(title="training", xlabel="MB read", ylabel="bits per byte")
    panels[1].set(title="validation", xlabel="MB read")
    if later and max(later) > min(later):  # The first steps would squeeze all the rest.
        margin = (max(later) - min(later)) / 20
        panels[0].set_ylim(min(later) - margin, max(later) + margin)
    return _finish(figure, panels[0])


def scaling_figure(comparison: Comparison) -> Figure:
    """Each family's best at each budget against FLOPs, with its law, and beside that each run against time."""
    figure = _figure([*map(_label, comparison.scalings), "frontier"])
    axes, by_time = figure.subplots(1, 2, sharey=True)
    for (family, own), style in zip(comparison.scalings.items(), _styles(), strict=False):
        flops, best = (
            [each.flops for each in own.fit.optima],
            [own.of_optimum(at, "bpb") for at in range(len(own.budgets))],
        )
        axes.plot(
            flops, [each.value for each in best], ls="" if own.fit.law else "-", label=_label(family), **style
        )
        if own.resampled:
            axes.vlines(
                flops, [each.low or 0 for each in best], [each.high or 0 for each in best], style["color"]
            )
        if own.fit.law:
            line = np.geomspace(flops[0], flops[-1], 30)
            axes.plot(line, [own.fit.law(each) for each in line], color=style["color"], linewidth=1)
        rows = [row for row in comparison.rows if row.family == family]
        by_time.plot(
            [row.train_seconds for row in rows],
            [row.bpb for row in rows],
            ls="" if comparison.has_sizes(family) else "-",
            lw=1,
            **style,
        )
    if len(comparison.scalings) > 1:
        frontier = np.array([(row.total_flops, row.bpb) for row in comparison.frontier])
        axes.plot(*frontier.T, "k:", linewidth=1, label="frontier")
    axes.set(xscale="log", xlabel="training FLOPs", ylabel=_BPB)
    by_time.set(xscale="log", xlabel="training seconds")
    _with_plain_ticks(axes, by_time)
    return _finish(figure, axes)


def isoflop_figure(comparison: Comparison) -> Figure:
    """A panel for each family that has several sizes, and in it a curve for each budget."""
    families = [each for each in comparison.scalings if comparison.has_sizes(each)]
    columns, budgets = min(len(families), 3), sorted({row.budget for row in comparison.rows})
    figure = Figure((_WIDTH, 1 + 3 * (lines := -(-len(families) // columns))), layout="constrained")
    panels = figure.subplots(lines, columns, sharey=True, squeeze=False).flatten()
    for axes in panels[len(families) :]:
        axes.remove()
    for family, axes in zip(families, panels, strict=False):
        own = comparison.scalings[family]
        for budget, best in zip(own.budgets, own.fit.optima, strict=True):
            points = sorted(
                (row.flops_per_byte or 1, row.bpb)
                for row in comparison.rows
                if (row.family, row.budget) == (family, budget)
            )
            colour = f"C{budgets.index(budget)}"  # type: ignore[arg-type]
            axes.plot(*np.array(points).T, "o-", color=colour, ms=4, lw=1, label=f"{best.flops:.1g} FLOPs")
            _mark_best(axes, best.size, best.bpb, best.is_at_edge)
        axes.set(xscale="log", xlabel="forward FLOPs per byte")
        axes.set_title(_label(family, 30), fontsize="medium")
    for axes in panels[::columns]:
        axes.set_ylabel(_BPB)
    _with_plain_ticks(*panels[: len(families)])
    return _finish(figure, *panels[: len(families)])


def _mark_best(axes: Axes, x: float, y: float, is_at_edge: bool) -> None:
    axes.plot(
        x,
        y,
        "rx" if is_at_edge else "k*",
        ms=10,
        label="best, at the edge" if is_at_edge else "best",
        zorder=3,
    )


def _with_plain_ticks(*panels: Axes) -> None:
    for each in panels:
        each.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        each.xaxis.set_major_formatter("{x:.2g}")
        each.tick_params(which="minor", labelbottom=False)


def sweep_figure(comparison: Comparison) -> Figure:
    """Against the value of the swept key, with a line for each combination of whatever else differs."""
    lines, key = comparison.sweep, comparison.key
    figure = _figure([_label(each.label) for each in lines])
    axes = figure.subplots()
    for (label, scores), style in zip(lines, _styles(), strict=False):
        xs = sorted(scores)
        spread = [stdev(scores[x]) if len(scores[x]) > 1 else 0 for x in xs]
        axes.errorbar(xs, [mean(scores[x]) for x in xs], spread, capsize=3, label=_label(label), **style)
    for line in (each for each in lines if each.is_at_edge):
        _mark_best(axes, line.best, mean(line.scores[line.best]), is_at_edge=True)
    values = sorted({x for line in lines for x in line.scores})
    axes.set(
        xlabel=key, ylabel=_BPB, xscale="log" if values[0] > 0 and values[-1] >= 8 * values[0] else "linear"
    )
    if len(values) <= 10:
        axes.set_xticks(values, [f"{value:.3g}" for value in values])
        axes.minorticks_off()
    return _finish(figure, axes)


def ranking_figure(rows: Sequence[Row]) -> Figure:
    """For arms that lie on no axis: one line each, the best on top."""
    rows = sorted(rows, key=lambda row: -row.bpb)
    labels = [_label(row.arm, 45) for row in rows]
    height = max(label.count("\n") + 2 for label in labels) * 0.2 * len(rows)
    figure = Figure((_WIDTH, 1.2 + height), layout="constrained")
    axes = figure.subplots()
    axes.errorbar(
        [row.bpb for row in rows],
        range(len(rows)),
        xerr=[row.bpb_stdev or 0 for row in rows],
        fmt="o",
        capsize=3,
    )
    axes.set_yticks(range(len(rows)), labels)
    axes.set(xlabel=_BPB, ylim=(-0.5, len(rows) - 0.5))
    return _finish(figure, axes)
