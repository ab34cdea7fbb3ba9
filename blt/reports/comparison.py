"""Compares finished runs: sorts them into the arms of a study, with a table and a power law for each arm."""

import csv
import io
import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cache, cached_property
from math import exp, log
from pathlib import PurePath
from statistics import linear_regression, mean, stdev
from typing import Any

from blt.io.console import legible

# These change a run's noise, length, speed or logs, and not what it is.
_NOT_AN_ARM = (
    *(
        "seed",
        "run_dir",
        "sweep_dir",
        "cache_dir",
        "overrides",
        "logger",
        "loggers",
        "watch",
        "profiler",
        "smoke",
    ),
    *("trust_code", "entropy_model", "data.path", "data.valid_path", "continue_from", "hydra", "trainer"),
    *("model.provenance", "calibration_tolerance"),
)
_IS_AN_ARM = (
    "trainer.batch_bytes",
    "trainer.precision",
    "trainer.budget_includes_entropy",
    "trainer.final_valid_bytes",
)
_LONGEST_VALUE = 40
_OF_LABELS = {"accuracy": "Accuracy", "macro_f1": "Macro F1", "mcc": "MCC"}
_BUDGETS_FOR_A_FIT = 3


@dataclass(frozen=True)
class Result:
    overrides: Sequence[str]
    settings: dict[str, Any]  # The whole config, by dotted key.
    metrics: dict[str, Any] | None  # None until it has finished.
    curves: list[dict[str, float]]

    @cached_property
    def arm_settings(self) -> dict[str, str]:
        return {key: json.dumps(value) for key, value in self.settings.items() if sets_an_arm(key)}

    @property
    def budget(self) -> tuple[float, ...]:
        flops, passes = self.settings["trainer.max_flops"], self.settings.get("trainer.max_passes")
        return (flops or 0, passes or 0, 0 if flops or passes else self.settings["trainer.max_steps"])


@cache
def sets_an_arm(key: str) -> bool:
    return key in _IS_AN_ARM or not f"{key}.".startswith(tuple(f"{each}." for each in _NOT_AN_ARM))


def arm_names(results: Sequence[Result]) -> list[str]:
    """For each run: the overrides that tell its arm from the others, and where those do not, the settings."""
    arms: dict[str, list[Result]] = {}
    for result in results:
        arms.setdefault(_identity(result), []).append(result)
    tells = _telling(results)
    typed = {identity: tuple(filter(tells, _common_overrides(runs))) for identity, runs in arms.items()}
    twins = defaultdict(list)
    for identity, own in typed.items():
        twins[own].append(arms[identity][0].arm_settings)
    varied = {own: _varied_keys(settings) for own, settings in twins.items()}
    names = {}
    for identity, own in typed.items():
        settings = arms[identity][0].arm_settings
        keys = [key for key, value in settings.items() if value != '""' and key in varied[own]]
        parts = [
            *(each.replace("'", "") for each in own),
            *(f"{key}={settings[key].strip(chr(34))}" for key in keys),
        ]
        names[identity] = parts
    short = {
        identity: " ".join(map(_shortened, parts[:4])) + " …" * (len(parts) > 4)
        for identity, parts in names.items()
    }
    is_ambiguous = len(set(short.values())) < len(short)
    chosen = {identity: " ".join(parts) for identity, parts in names.items()} if is_ambiguous else short
    return [
        legible(chosen[_identity(result)].encode(errors="surrogateescape")) or "base" for result in results
    ]


def _identity(result: Result) -> str:
    return json.dumps(result.arm_settings, sort_keys=True)


def _varied_keys(settings: Sequence[dict[str, str]]) -> set[str]:
    counts = Counter(pair for each in settings for pair in each.items())
    return {key for (key, _), count in counts.items() if count < len(settings)}


def _common_overrides(runs: Sequence[Result]) -> list[str]:
    return [each for each in runs[0].overrides if all(each in run.overrides for run in runs)]


def _telling(everyone: Sequence[Result]) -> Callable[[str], bool]:
    """Whether an override tells runs apart: not all have it, and it changes something between them."""
    shared, varied = _common_overrides(everyone), _varied_keys([result.arm_settings for result in everyone])
    known = {key for result in everyone for key in result.arm_settings}

    def tells(override: str) -> bool:
        key = override.lstrip("+~").partition("=")[0].replace("/", ".")
        key = "data.content" if key == "data.path" else key
        return sets_an_arm(key) and override not in shared and (key in varied or key not in known)

    return tells


def _shortened(part: str) -> str:
    key, _, value = part.partition("=")
    if len(value) > _LONGEST_VALUE:
        value = "…" + (PurePath(value).name if "/" in value else value)[-_LONGEST_VALUE:]
    return f"{key}={value}"


def swept_key(results: Sequence[Result]) -> str | None:
    """The number that takes the most values among the runs, if one varies. One that was typed comes first."""
    typed = {each.lstrip("+").partition("=")[0] for result in results for each in result.overrides}
    counts = {}
    for key in results[0].arm_settings:
        values = [result.settings.get(key) for result in results]
        is_number = all(isinstance(value, int | float) and not isinstance(value, bool) for value in values)
        if is_number and len(set(values)) > 1:
            counts[key] = len(set(values))
    # Among presets of different models many sizes differ, and none of them is what was swept.
    wanted = [key for key in counts if key in typed] or (list(counts) if len(counts) == 1 else [])
    return max(wanted, key=lambda key: counts[key], default=None)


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
    labels: Mapping[str, float] = field(default_factory=dict)  # A classifier's or a tagger's scores.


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
            labels={
                key: average(f"valid_{key}")
                for key in _OF_LABELS
                if all(f"valid_{key}" in run for run in runs)
            },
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
    if labelled := [row for row in rows if row.labels]:
        lines += ["", f"| Arm | {' | '.join(_OF_LABELS.values())} |", "|---|--:|--:|--:|"]
        lines += [
            f"| {escaped(row.arm)} | {' | '.join(f'{each:.3f}' for each in row.labels.values())} |"
            for row in labelled
        ]
    fits = [
        f"- {escaped(arm)}: bits per byte = {a:.3g} · FLOPs^{b:.4f}"
        for arm, (a, b) in power_laws(rows).items()
    ]
    return "\n".join([*lines, "", *fits]).rstrip() + "\n"


def as_csv(tables: Mapping[str, Sequence[Row]]) -> str:
    """`tables` has the rows for each validation set."""
    table = io.StringIO()
    columns = [*(each.name for each in fields(Row) if each.name != "labels"), "validation"]
    columns += _OF_LABELS if any(row.labels for rows in tables.values() for row in rows) else ()
    writer = csv.DictWriter(table, columns, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    # A spreadsheet would take Hydra's leading + for a formula.
    for name, rows in tables.items():
        writer.writerows(
            asdict(row)
            | dict(row.labels)
            | {"arm": row.arm.lstrip("+=-@"), "validation": name.lstrip("+=-@")}
            for row in rows
        )
    return table.getvalue()
