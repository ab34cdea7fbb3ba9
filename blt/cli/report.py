"""`blt report`: run folders to a table and plots."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal

from blt.cli.jobs import single_request
from blt.compose import generated
from blt.config import Request
from blt.config.schema import flatten, parse
from blt.data.config import label_of
from blt.errors import require, require_positive
from blt.formats.paths import run_folder_of
from blt.io.console import in_markdown, legible
from blt.io.files import digest, read_json
from blt.reports.comparison import Comparison, Result, arm_names, sets_an_arm
from blt.reports.metrics_file import read_rows
from blt.reports.run_plots import curves_figure, isoflop_figure, ranking_figure, scaling_figure, sweep_figure
from blt.reports.tables import as_csv, as_markdown
from blt.training.run_folder import Run, runs_under

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportConfig:
    runs: list[Path]
    output: Path
    formats: list[Literal["png", "svg", "pdf"]]
    size_keys: list[str]
    predict: float | None

    def __post_init__(self) -> None:
        require_positive(self, "predict")


def main(arguments: Sequence[str]) -> None:
    values = single_request("report", arguments).values
    folders = values["runs"] if isinstance(values["runs"], list) else [values["runs"]]
    config = parse(ReportConfig, values | {"runs": folders})
    found = {folder: runs_under(folder.expanduser()) for folder in config.runs}
    for folder, each in found.items():
        require(each, f"There is no run in {folder}.")
    # A copy of a run's folder is not another seed.
    runs = list({_identity(run): run for each in found.values() for run in each}.values())
    require(runs, "Name the folders to compare: runs=[a,b].")
    # Stage 1 is a cost of the runs that use it, and not their rival.
    runs = [run for run in runs if run.record["config"]["stage"] != "entropy_lm"] or runs
    groups = {name: [*map(_result, own)] for name, own in _by_validation(runs).items()}
    config.output.mkdir(parents=True, exist_ok=True)
    tables = {}
    for number, (name, results) in enumerate(groups.items(), 1):
        if comparison := _draw(results, config, f"-{number}" * (number > 1)):
            tables[name, number] = comparison
    if unfinished := sum(not run.is_finished for run in runs):
        log.info(f"{unfinished} of {len(runs)} runs have not finished, and appear in the curves only.")
    if tables:
        has_headings = len(groups) > 1 or any(run.scored_copies for run in runs)
        text = "\n".join(
            f"## {number}. Validated on {in_markdown(name)}\n\n" * has_headings
            + as_markdown(each, config.predict)
            for (name, number), each in tables.items()
        )
        (config.output / "report.md").write_text(text, "utf-8")
        (config.output / "report.csv").write_text(
            as_csv({name: each for (name, _), each in tables.items()}), "utf-8"
        )
        print(text, end="")
    log.info(f"The report is in {config.output}")


def _identity(run: Run) -> str:
    return digest(run.record, run.metrics if run.is_finished else None)


def _by_validation(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """Scores compare only if they are of the same text, whatever its files are called."""
    records = [run.record for run in runs]

    def as_named(record: dict[str, Any]) -> str:
        return digest(record["data"], _validation_names(record))

    def scored(record: dict[str, Any]) -> str | None:
        digests, weights = (
            [each["scored"] for each in record["sources"]],
            [weight for _, weight in record["data"]],
        )
        shares = [round(weight / sum(weights), 6) for weight in weights]
        return digest(sorted(zip(digests, shares, strict=True))) if all(digests) else None

    # The first release did not record it, so such a run goes with a later one of the same data.
    known = {as_named(record): key for record in records if (key := scored(record))}
    groups: dict[str, list[Run]] = {}
    for run, record in zip(runs, records, strict=True):
        groups.setdefault(scored(record) or known.get(as_named(record), as_named(record)), []).append(run)

    def name(key: str, run: Run) -> str:
        copies = f", {run.scored_copies:.0%} of which was trained on" * bool(run.scored_copies)
        return legible(
            f"{', '.join(_validation_names(run.record))} ({key[:6]}){copies}".encode(errors="surrogateescape")
        )

    return {name(key, own[0]): own for key, own in groups.items()}


def _validation_names(record: dict[str, Any]) -> list[str]:
    data = record["config"]["data"]
    sources = [data | own for own in (data["sources"] or {"": {}}).values()]
    return [
        label_of(each["valid_path"])
        or f"a part of {label_of(each['path']) or each['hub'] or 'the built-in corpus'}"
        for each in sources
    ]


def _draw(results: list[Result], config: ReportConfig, suffix: str) -> Comparison | None:
    """The figures of runs whose scores compare. Returns the comparison of those that have finished."""
    arms = arm_names(results)
    figures, comparison = {"curves": curves_figure(results, arms)}, None
    if finished := [result for result in results if result.metrics]:
        own = [arm for result, arm in zip(results, arms, strict=True) if result.metrics]
        comparison = Comparison(finished, own, config.size_keys)
        rows, sweep = comparison.rows, sweep_figure(comparison) if comparison.key else None
        has_budgets = len({row.budget for row in rows}) > 1 and all(row.total_flops for row in rows)
        figures["report"] = scaling_figure(comparison) if has_budgets else sweep or ranking_figure(rows)
        figures |= {"sweep": sweep} if sweep and has_budgets else {}
        if any(map(comparison.has_sizes, comparison.scalings)):
            figures["isoflop"] = isoflop_figure(comparison)
    for (name, figure), form in product(figures.items(), config.formats):
        figure.savefig(config.output / f"{name}{suffix}.{form}", dpi=120)
    return comparison


def _result(run: Run) -> Result:
    record, defaults = run.record, generated()
    config = record["config"]
    # A key that came after the run was at its default there.
    older = {
        group: defaults.get(f"{(config[group] or {}).get('kind', group)}_defaults")
        for group in ("model", "patcher", "optimizer", "data")
    }
    settings = dict(flatten(defaults["run_defaults"] | older)) | dict(flatten(config))
    settings = {key: value for key, value in settings.items() if value != "???"}
    # Data and stage 1 count by what they are, and not by where they lie.
    settings["data.content"] = digest(record["data"])[:6]
    if (description := run.folder / "patcher" / "config.json").exists():
        settings |= flatten(read_json(description).get("entropy_model") or {}, "entropy.model.")
    settings |= _stage_one_training(config)
    typed = Request({}, tuple(config["overrides"])).typed
    if "arm" in typed and "entropy.max_flops" not in typed:  # An arm may give stage 1 a share of each budget.
        settings.pop("entropy.max_flops", None)
    metrics = run.metrics if run.is_finished else None
    # By the share of the run, so that cool-downs of several lengths are one arm.
    steps = metrics["steps"] if metrics else config["trainer"]["max_steps"]
    changed = [each for each in record["changes"] if sets_an_arm(each["key"])]
    settings["earlier"] = ",".join(
        f"{each['key']}:{each['was']}@{each['step'] / steps:.0%}" for each in changed
    )
    return Result(config["overrides"], settings, metrics, read_rows(run.folder / "metrics.csv"))


def _stage_one_training(config: dict[str, Any]) -> dict[str, Any]:
    """How the entropy model was trained, if its run is still there."""
    run = Run(run_folder_of(Path(config["entropy_model"] or "")))
    if not (config["entropy_model"] and run.is_started):
        return {}
    first = run.record["config"]
    lengths = {
        key: first["trainer"].get(key) for key in ("max_steps", "max_flops", "max_passes", "batch_bytes")
    }
    optimizer = generated()["optimizer_defaults"] | first["optimizer"]
    return dict(flatten(lengths | {"optimizer": optimizer}, "entropy."))
