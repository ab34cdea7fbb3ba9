"""`python train.py`: one stage or both, alone or in a sweep."""

from collections.abc import Sequence
from pathlib import Path

from blt.cli.jobs import run_jobs
from blt.cli.studies import control_of
from blt.request import Request
from blt.training.phases import phases_of
from blt.training.pipeline import run_phases


def main(arguments: Sequence[str]) -> None:
    run_jobs("train", arguments, job)
    if control := control_of(arguments):
        run_jobs("train", control, job)


def job(request: Request, sweep_folder: Path | None) -> float:
    """Returns the last phase's bits per byte, which is what Optuna minimises."""
    if sweep_folder:
        request.values.update(run_dir=sweep_folder, sweep_dir=sweep_folder.parent)
    return float(run_phases(phases_of(request)).metrics["valid_bpb"])
