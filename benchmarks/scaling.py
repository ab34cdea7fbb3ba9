"""Fits the scores of `cpu/scaling` that scaling.csv holds, as `blt report` would fit their runs.

The study takes many hours, so its scores are kept here. `--add` takes in those of a folder of runs.
"""

import argparse
import csv
from pathlib import Path

from blt.reports.comparison import Comparison, Result, arm_names
from blt.reports.run_plots import isoflop_figure
from blt.reports.tables import fits_as_markdown
from blt.training.run_folder import runs_under

TABLE = Path(__file__).with_suffix(".csv")
COLUMNS = ("arm", "flops", "width", "seed", "flops_per_byte", "bpb")


def lines_of(folder: Path) -> list[tuple[str, ...]]:
    lines = []
    for run in runs_under(folder):
        if run.is_finished and (config := run.record["config"])["stage"] != "entropy_lm":
            typed = dict(each.split("=", 1) for each in config["overrides"])
            if not {"arm", "study.point"} <= typed.keys():
                raise SystemExit(f"{run.folder} is not a run of experiment=cpu/scaling.")
            flops, width = typed["study.point"].strip("[]").split(",")
            figures = f"{run.metrics['flops_per_byte']:.0f}", f"{run.metrics['valid_bpb']:.4f}"
            lines.append((typed["arm"], f"{float(flops):g}", width, str(config["seed"]), *figures))
    if not lines:
        raise SystemExit(f"{folder} holds no finished run.")
    return lines


def comparison_of(lines: list[tuple[str, ...]]) -> Comparison:
    results = []
    for arm, flops, width, _, size, bpb in lines:
        settings = {"arm": arm, "width": int(width), "trainer.max_flops": float(flops)}
        metrics = {"total_flops": float(flops), "flops_per_byte": float(size), "valid_bpb": float(bpb)}
        unknown = dict.fromkeys(("parameters", "train_bytes", "train_seconds"), 0)
        results.append(Result([f"arm={arm}", f"width={width}"], settings, metrics | unknown, []))
    return Comparison(results, arm_names(results), ["width"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--add", type=Path, help="a folder of the study's runs")
    parser.add_argument(
        "--predict", type=float, default=1e14, help="FLOPs; runs of as many stay out of the fit"
    )
    parser.add_argument("--figure", type=Path, help="draw the scores by size here")
    arguments = parser.parse_args()
    _, *lines = map(tuple, csv.reader(TABLE.read_text().splitlines()))
    if arguments.add:
        newest = {line[:4]: line for line in [*lines, *lines_of(arguments.add)]}
        lines = sorted(newest.values(), key=lambda line: (line[0], *map(float, line[1:4])))
        TABLE.write_text("".join(",".join(line) + "\n" for line in [COLUMNS, *lines]))
    comparison = comparison_of([line for line in lines if float(line[1]) < arguments.predict])
    print("\n".join(fits_as_markdown(comparison, arguments.predict)))
    if arguments.figure:
        isoflop_figure(comparison).savefig(arguments.figure, dpi=100)


if __name__ == "__main__":
    main()
