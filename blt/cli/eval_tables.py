"""The tables that `eval.py` prints."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any

from blt.io.console import print_table
from blt.models.label_head import LABEL_SCORES

log = logging.getLogger(__name__)

Result = dict[str, Any]
_WIDEST_MATRIX, _COMMONEST_ERRORS = 20, 10


def show(results: Sequence[Result]) -> None:
    """One model in detail, or several side by side."""
    if len(results) == 1:
        _show_sets(results[0])
        _show_tasks(results[0])
    else:
        figures = [dict(_figures(each)) for each in results]
        rows = [(*key, *(each[key] for each in figures)) for key in figures[0]]
        print_table(("set or task", "metric", "noise", *(each["checkpoint"] for each in results)), rows)
    for result in results:
        _show_latent_use(result, with_name=len(results) > 1)
    if any(name.startswith("cute_") for name in results[0].get("tasks", ())):
        log.info("CUTE's prompts here are our own, so its scores are not comparable with published ones.")


def _task_scores(values: dict[str, Any]) -> dict[str, float]:
    return {
        key: value for key, value in values.items() if key not in ("items", "chance") and "_stderr" not in key
    }


def _figures(result: Result) -> Iterator[tuple[tuple[str, str, str], float]]:
    for noise, sets in ({"": result.get("sets", {})} | result.get("noised_sets", {})).items():
        for name, each in sets.items():
            labels = [((name, key, noise), each[key]) for key in LABEL_SCORES if key in each]
            yield from labels or [((name, "bits per byte", noise), each["bpb"])]
    for noise, tasks in ({"": result.get("tasks", {})} | result.get("noised", {})).items():
        for name, values in tasks.items():
            yield from (((name, metric, noise), value) for metric, value in _task_scores(values).items())


def _show_sets(result: Result) -> None:
    columns = {
        "bpb": "bits per byte",
        "bpc": "bits per character",
        "patch_size": "patch size",
        "bytes": "bytes",
    }
    if "accuracy" in result:
        columns = LABEL_SCORES | {"labels": "labels"}
    keys = (*columns, "documents")
    rows = [
        (f"{name}, {noise}" if noise else name, *(each[key] for key in keys))
        for noise, sets in ({"": result.get("sets", {})} | result.get("noised_sets", {})).items()
        for name, each in sets.items()
    ]
    if rows:
        print_table(("set", *columns.values(), "documents"), rows)
    for each in result.get("sets", {}).values():
        if "confusion" in each:
            _show_confusion(each["confusion"])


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
        for metric, value in _task_scores(values).items()
    ]
    if rows:
        print_table(("task", "metric", "items", "chance", "clean", *noised), rows)


def _show_confusion(matrix: dict[str, dict[str, int]]) -> None:
    """Of many labels, only the commonest errors."""
    names = sorted({*matrix, *(name for row in matrix.values() for name in row)})
    if len(names) <= _WIDEST_MATRIX:
        rows = [(true, *(row.get(name) for name in names)) for true, row in matrix.items()]
        print_table(("true \\ predicted", *names), rows)
    else:
        errors = [(true, *each) for true, row in matrix.items() for each in row.items() if each[0] != true]
        print_table(
            ("true", "predicted", "count"), sorted(errors, key=lambda each: -each[2])[:_COMMONEST_ERRORS]
        )


def _show_latent_use(result: Result, with_name: bool) -> None:
    for name, views in result.get("latent_use", {}).items():
        for title, bins in zip(("place in a patch", "patch length"), views.values(), strict=True):
            rows = [(key, *each.values(), each["bpb_without"] - each["bpb"]) for key, each in bins.items()]
            first = f"{result['checkpoint']}, " * with_name + f"{name}: {title}"
            print_table((first, "bytes", "bits per byte", "without the latent model", "its gain"), rows)
