"""The pictures of a report: curves, and final scores against FLOPs, a swept value or the arm."""

import textwrap
from collections import defaultdict
from collections.abc import Sequence
from itertools import cycle, product
from statistics import mean, stdev

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from blt.reports.comparison import Result, Row, by_arm, power_laws
from blt.reports.patch_figures import literal

_WIDTH = 9
_BPB = "held-out bits per byte"


def _label(arm: str) -> str:
    return literal("\n".join(textwrap.wrap(arm, 100)))


def _figure(labels: Sequence[str]) -> Figure:
    """With room below for a legend of these."""
    lines = sum(label.count("\n") + 1 for label in set(labels))
    return Figure((_WIDTH, 4.2 + 0.24 * lines), layout="constrained")


def _finish(figure: Figure, axes: Axes) -> Figure:
    for each in figure.axes:
        each.grid(alpha=0.3, which="both")
    handles, labels = axes.get_legend_handles_labels()
    if labels and labels != ["base"]:
        figure.legend(handles, labels, loc="outside lower left", frameon=False)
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


def scaling_figure(rows: Sequence[Row]) -> Figure:
    """Against FLOPs, and beside that against time."""
    figure = _figure([_label(row.arm) for row in rows])
    (axes, by_time), laws = figure.subplots(1, 2, sharey=True), power_laws(rows)
    for index, (arm, points) in enumerate(by_arm(rows).items()):
        flops, colour = np.array([row.total_flops for row in points]), f"C{index}"
        spread = [row.bpb_stdev or 0 for row in points]
        style = "o" if arm in laws else "o-"
        axes.errorbar(
            flops, [row.bpb for row in points], spread, fmt=style, color=colour, capsize=3, label=_label(arm)
        )
        seconds = [row.train_seconds for row in points]
        by_time.errorbar(seconds, [row.bpb for row in points], spread, fmt="o-", color=colour, linewidth=1)
        if arm in laws:
            axes.plot(flops, laws[arm][0] * flops ** laws[arm][1], color=colour, linewidth=1)
    axes.set(xscale="log", xlabel="training FLOPs", ylabel=_BPB)
    by_time.set(xscale="log", xlabel="training seconds")
    for each in (axes, by_time):
        each.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        each.xaxis.set_major_formatter("{x:g}")
        each.tick_params(which="minor", labelbottom=False)
    return _finish(figure, axes)


def sweep_figure(results: Sequence[Result], arms: Sequence[str], key: str) -> Figure:
    """Against the value of `key`, with a line for each combination of whatever else differs."""
    lines: defaultdict[str, defaultdict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    has_budgets = len({result.budget for result in results}) > 1
    for result, arm in zip(results, arms, strict=True):
        assert result.metrics is not None
        rest = [
            part for part in arm.split(" ") if part.lstrip("+").partition("=")[0] != key and part != "base"
        ]
        label = " ".join([*rest, *[f"length {max(result.budget):.3g}"] * has_budgets])
        lines[_label(label or "base")][result.settings[key]].append(result.metrics["valid_bpb"])
    figure = _figure(list(lines))
    axes = figure.subplots()
    for label, scores in lines.items():
        xs = sorted(scores)
        spread = [stdev(scores[x]) if len(scores[x]) > 1 else 0 for x in xs]
        axes.errorbar(xs, [mean(scores[x]) for x in xs], spread, fmt="o-", capsize=3, label=label)
    values = sorted({x for scores in lines.values() for x in scores})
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
    labels = [literal("\n".join(textwrap.wrap(row.arm, 45))) for row in rows]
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
