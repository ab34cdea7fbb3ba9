"""Compares finished runs: sorts them into the arms of a study, and those into families of sizes."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import PurePath
from statistics import mean, stdev
from typing import Any, NamedTuple

from blt.io.console import legible
from blt.models.label_head import LABEL_SCORES
from blt.reports.scaling import Point, Scaling, scaling_of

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
    *("model.provenance", "calibration_tolerance", "study"),
)
_IS_AN_ARM = (
    "trainer.batch_bytes",
    "trainer.precision",
    "trainer.budget_includes_entropy",
    "trainer.final_valid_bytes",
)
_LONGEST_VALUE = 40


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

    @property
    def has_flop_budget(self) -> bool:
        """Only then do models of several sizes cost the same."""
        return bool(self.budget[0] and not self.budget[1])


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
    family: str
    budget: tuple[float, ...]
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


def rows_of(results: Sequence[Result], arms: Sequence[str], size_keys: Sequence[str] = ()) -> list[Row]:
    """One for each arm and budget, of finished runs."""
    groups, families = defaultdict(list), {}
    sizeless = arm_names([_without_size(each, size_keys) for each in results])
    for result, arm, family in zip(results, arms, sizeless, strict=True):
        families[arm, result.budget] = family if result.has_flop_budget and size_keys else arm
        if result.metrics:
            groups[arm, result.budget].append(result.metrics)

    def row(arm: str, budget: tuple[float, ...], runs: list[dict[str, Any]]) -> Row:
        def average(key: str) -> float:
            return float(mean(run[key] for run in runs))

        return Row(
            arm=arm,
            family=families[arm, budget],
            budget=budget,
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
                for key in LABEL_SCORES
                if all(f"valid_{key}" in run for run in runs)
            },
        )

    return [row(*key, runs) for key, runs in sorted(groups.items())]


class SweepLine(NamedTuple):
    """The scores at each value of the swept key, of runs that are alike in all else."""

    label: str
    scores: dict[float, list[float]]

    @property
    def best(self) -> float:
        return min(self.scores, key=lambda value: mean(self.scores[value]))

    @property
    def is_at_edge(self) -> bool:
        return len(self.scores) > 1 and self.best in (min(self.scores), max(self.scores))


class Comparison:
    """Of finished runs whose scores compare. Arms that differ only in `size_keys` are one family."""

    def __init__(self, results: Sequence[Result], arms: Sequence[str], size_keys: Sequence[str] = ()) -> None:
        self.results, self.arms, self.key = results, arms, swept_key(results)
        self.rows = rows_of(results, arms, size_keys)

    @cached_property
    def scalings(self) -> dict[str, Scaling]:
        """By family."""
        rows, points = {(row.arm, row.budget): row for row in self.rows}, defaultdict(list)
        for result, arm in zip(self.results, self.arms, strict=True):
            if (row := rows[arm, result.budget]).total_flops and result.metrics:
                # Seeds differ a little in their patches, and so in their FLOPs per byte.
                point = Point(
                    row.budget, row.total_flops, row.flops_per_byte or 1, result.metrics["valid_bpb"]
                )
                points[row.family].append(point)
        return {family: scaling_of(own, seed) for seed, (family, own) in enumerate(sorted(points.items()))}

    def has_sizes(self, family: str) -> bool:
        return len({row.arm for row in self.rows if row.family == family}) > 1

    @cached_property
    def frontier(self) -> list[Row]:
        """The best row of each budget, if it beats those of all smaller ones."""
        best: dict[object, Row] = {}
        for row in sorted((each for each in self.rows if each.total_flops), key=lambda each: each.bpb):
            best.setdefault(row.budget if row.budget[0] else row.total_flops, row)
        found: list[Row] = []
        for row in sorted(best.values(), key=lambda each: each.total_flops or 0):
            found += [row] * (not found or row.bpb < found[-1].bpb)
        return found

    @cached_property
    def sweep(self) -> list[SweepLine]:
        lines: defaultdict[str, dict[float, list[float]]] = defaultdict(dict)
        has_budgets = len({result.budget for result in self.results}) > 1
        for result, arm in zip(self.results, self.arms, strict=True):
            if self.key and result.metrics:
                rest = [part for part in arm.split(" ") if _key_of(part) != self.key and part != "base"]
                label = " ".join([*rest, *[f"(length {max(result.budget):.3g})"] * has_budgets]) or "base"
                lines[label].setdefault(result.settings[self.key], []).append(result.metrics["valid_bpb"])
        return [SweepLine(*each) for each in lines.items()]


def _key_of(part: str) -> str:
    return part.lstrip("+").partition("=")[0]


def _without_size(result: Result, size_keys: Sequence[str]) -> Result:
    """A stage 1 of another size makes another family. A precision that follows from the size does not."""

    def stays(key: str) -> bool:
        if key == "trainer.precision":
            return key in map(_key_of, result.overrides)
        return key.rpartition(".")[2] not in size_keys or key.startswith("entropy.")

    return replace(
        result,
        overrides=[each for each in result.overrides if stays(_key_of(each))],
        settings={key: value for key, value in result.settings.items() if stays(key)},
    )
