"""`blt report`: run folders to a table and a plot."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blt.cli.jobs import single_request
from blt.errors import require
from blt.files import digest
from blt.reports.comparison import Result, as_csv, as_markdown, rows_of, scaling_figure
from blt.schema import parse
from blt.training.runs import Run, finished_runs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReportConfig:
    runs: list[Path]
    output: Path


def main(arguments: Sequence[str]) -> None:
    values = single_request("report", arguments).values
    folders = values["runs"] if isinstance(values["runs"], list) else [values["runs"]]
    config = parse(ReportConfig, values | {"runs": folders})
    found = {folder: finished_runs(folder.expanduser()) for folder in config.runs}
    for folder, each in found.items():
        require(each, f"There is no finished run in {folder}.")
    runs = list({run.folder.resolve(): run for each in found.values() for run in each}.values())
    require(runs, "Name the folders to compare: runs=[a,b].")
    # Stage 1 is a cost of the runs that use it, and not their rival.
    runs = [run for run in runs if run.record["config"]["stage"] != "entropy_lm"] or runs
    if len({digest(run.record["data"]) for run in runs}) > 1:
        log.warning(
            "These runs were trained on different data, so their bits per byte may not be comparable."
        )
    rows = rows_of([_result(run) for run in runs])
    config.output.mkdir(parents=True, exist_ok=True)
    (config.output / "report.md").write_text(as_markdown(rows), "utf-8")
    (config.output / "report.csv").write_text(as_csv(rows), "utf-8")
    scaling_figure(rows).savefig(config.output / "report.png", dpi=120)
    print(as_markdown(rows), end="")
    log.info(f"The table and the plot are in {config.output}")


def _result(run: Run) -> Result:
    config = run.record["config"]
    return Result(
        config["overrides"], config["trainer"]["max_flops"] or config["trainer"]["max_steps"], run.metrics
    )
