"""Prints what `eval.py` has found."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from blt.cli.console import print_table

log = logging.getLogger(__name__)

Result = dict[str, Any]


def show(results: Sequence[Result]) -> None:
    """One model in detail, or several side by side."""
    if len(results) == 1:
        _show_sets(results[0])
        _show_tasks(results[0])
    else:
        figures = [dict(_figures(each)) for each in results]
        rows = [(*key, *(each[key] for each in figures)) for key in figures[0]]
        print_table(("set or task", "metric", "noise", *(each["checkpoint"] for each in results)), rows)
    if any(name.startswith("cute_") for name in results[0].get("tasks", ())):
        log.info("CUTE's prompts here are our own, so its scores are not comparable with published ones.")


def _scores(values: dict[str, Any]) -> dict[str, float]:
    return {
        key: value for key, value in values.items() if key not in ("items", "chance") and "_stderr" not in key
    }


def _figures(result: Result) -> Iterator[tuple[tuple[str, str, str], float]]:
    for noise, sets in ({"": result.get("sets", {})} | result.get("noised_sets", {})).items():
        yield from (((name, "bits per byte", noise), each["bpb"]) for name, each in sets.items())
    for noise, tasks in ({"": result.get("tasks", {})} | result.get("noised", {})).items():
        for name, values in tasks.items():
            yield from (((name, metric, noise), value) for metric, value in _scores(values).items())


def _show_sets(result: Result) -> None:
    keys = ("bpb", "bpc", "patch_size", "bytes", "documents")
    rows = [
        (f"{name}, {noise}" if noise else name, *(each[key] for key in keys))
        for noise, sets in ({"": result.get("sets", {})} | result.get("noised_sets", {})).items()
        for name, each in sets.items()
    ]
    if rows:
        print_table(("set", "bits per byte", "bits per character", "patch size", "bytes", "documents"), rows)


def _show_tasks(result: Result) -> None:
    noised = result.get("noised", {})
    rows = [
        (
            name,
            metric,
            values.get("items"),
            values.get("chance"),
            value,
            *(run[name][metric] for run in noised.values()),
        )
        for name, values in result.get("tasks", {}).items()
        for metric, value in _scores(values).items()
    ]
    if rows:
        print_table(("task", "metric", "items", "chance", "clean", *noised), rows)
