"""Sorts runs into the arms of a study by their settings, and names each arm by what sets it apart."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from blt.legible import legible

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

    @property
    def arm_settings(self) -> dict[str, str]:
        return {key: json.dumps(value) for key, value in self.settings.items() if sets_an_arm(key)}

    @property
    def budget(self) -> tuple[float, ...]:
        flops, passes = self.settings["trainer.max_flops"], self.settings.get("trainer.max_passes")
        return (flops or 0, passes or 0, 0 if flops or passes else self.settings["trainer.max_steps"])


def sets_an_arm(key: str) -> bool:
    return key in _IS_AN_ARM or not f"{key}.".startswith(tuple(f"{each}." for each in _NOT_AN_ARM))


def arm_names(results: Sequence[Result]) -> list[str]:
    """For each run: the overrides that tell its arm from the others, and where those do not, the settings."""
    arms: dict[str, list[Result]] = {}
    for result in results:
        arms.setdefault(_identity(result), []).append(result)
    typed = {identity: _telling_overrides(runs, results) for identity, runs in arms.items()}
    names = {}
    for identity, own in typed.items():
        settings = arms[identity][0].arm_settings
        twins = [arms[other][0].arm_settings for other in arms if other != identity and typed[other] == own]
        keys = [
            key
            for key, value in settings.items()
            if value != '""' and any(twin.get(key) != value for twin in twins)
        ]
        parts = [*own, *(f"{key}={settings[key].strip(chr(34))}" for key in keys)]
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


def _telling_overrides(runs: Sequence[Result], everyone: Sequence[Result]) -> list[str]:
    """Those of all the arm's runs, less any that all runs have or that change nothing between them."""

    def tells(override: str) -> bool:
        key = override.lstrip("+~").partition("=")[0].replace("/", ".")
        is_data = key in ("data.path", "data.valid_path")
        values = {result.arm_settings.get("data.content" if is_data else key) for result in everyone}
        is_shared = all(override in result.overrides for result in everyone)
        return (is_data or sets_an_arm(key)) and not is_shared and (len(values) > 1 or values == {None})

    common = [each for each in runs[0].overrides if all(each in run.overrides for run in runs)]
    return [each.replace("'", "") for each in common if tells(each)]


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
