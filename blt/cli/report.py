"""`blt report`: run folders to a table and plots."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blt.cli.jobs import single_request
from blt.errors import require
from blt.files import digest, read_json
from blt.formats.locating import run_folder_of
from blt.presets import generated
from blt.reports.arms import Result, arm_names, sets_an_arm, swept_key
from blt.reports.comparison import as_csv, as_markdown, rows_of
from blt.reports.metrics_file import read_rows
from blt.reports.plots import curves_figure, ranking_figure, scaling_figure, sweep_figure
from blt.request import Request
from blt.schema import flatten, parse
from blt.training.runs import Run, runs_under

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportConfig:
    runs: list[Path]
    output: Path


def main(arguments: Sequence[str]) -> None:
    values = single_request("report", arguments).values
    folders = values["runs"] if isinstance(values["runs"], list) else [values["runs"]]
    config = parse(ReportConfig, values | {"runs": folders})
    found = {folder: runs_under(folder.expanduser()) for folder in config.runs}
    for folder, each in found.items():
        require(each, f"There is no run in {folder}.")
    runs = list({run.folder.resolve(): run for each in found.values() for run in each}.values())
    require(runs, "Name the folders to compare: runs=[a,b].")
    # Stage 1 is a cost of the runs that use it, and not their rival.
    runs = [run for run in runs if run.record["config"]["stage"] != "entropy_lm"] or runs
    if len({digest(run.record["data"]) for run in runs}) > 1:
        log.warning(
            "These runs were trained on different data, so their bits per byte may not be comparable."
        )
    results = [_result(run) for run in runs]
    arms = arm_names(results)
    config.output.mkdir(parents=True, exist_ok=True)
    curves_figure(results, arms).savefig(config.output / "curves.png", dpi=120)
    if unfinished := sum(result.metrics is None for result in results):
        log.info(f"{unfinished} of {len(results)} runs have not finished, and appear in the curves only.")
    if finished := [(result, arm) for result, arm in zip(results, arms, strict=True) if result.metrics]:
        _compare([result for result, _ in finished], [arm for _, arm in finished], config.output)
    log.info(f"The report is in {config.output}")


def _compare(results: list[Result], arms: list[str], output: Path) -> None:
    rows, key = rows_of(results, arms), swept_key(results)
    (output / "report.md").write_text(as_markdown(rows), "utf-8")
    (output / "report.csv").write_text(as_csv(rows), "utf-8")
    print(as_markdown(rows), end="")
    has_budgets = len({result.budget for result in results}) > 1 and all(row.total_flops for row in rows)
    sweep = sweep_figure(results, arms, key) if key else None
    (scaling_figure(rows) if has_budgets else sweep or ranking_figure(rows)).savefig(
        output / "report.png", dpi=120
    )
    if sweep and has_budgets:
        sweep.savefig(output / "sweep.png", dpi=120)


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
    settings["data.valid"] = Path(config["data"]["valid_path"] or "").name
    metrics = run.metrics if run.is_finished else None
    # By the share of the run, so that cool-downs of several lengths are one arm.
    steps = metrics["steps"] if metrics else config["trainer"]["max_steps"]
    changed = [each for each in record.get("changes", []) if sets_an_arm(each["key"])]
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
