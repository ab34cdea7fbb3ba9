"""Sorts runs into the arms of a study by their settings, and names each arm by what sets it apart."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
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
    *("model.provenance", "calibration_tolerance"),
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
