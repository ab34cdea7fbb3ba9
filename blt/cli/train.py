"""`python train.py`: one stage or both, alone or in a sweep. A study's control follows as a sweep of its own."""

import re
from collections.abc import Sequence
from pathlib import Path

from blt.cli.jobs import run_jobs
from blt.compose import value_of
from blt.config import Request
from blt.training.pipeline import run_stages
from blt.training.resolve import stages_of

_CHOOSE_A_STUDY = ("experiment", "control")
_CHOOSE_STAGE_ONE = ("entropy", "entropy_model", "entropies")
_CHOOSE_A_MODEL = ("arm", "model", "patcher", *_CHOOSE_STAGE_ONE, "init_from", "latent_from")


def main(arguments: Sequence[str]) -> None:
    run_jobs("train", arguments, job)
    if control := control_of(arguments):
        run_jobs("train", control, job)


def job(request: Request, sweep_folder: Path | None) -> float:
    """Returns the last stage's bits per byte, or what its labels' score lacks of 1. Optuna minimises that."""
    if sweep_folder:
        request.values.update(run_dir=sweep_folder, sweep_dir=sweep_folder.parent)
    stages = stages_of(request)
    metrics, key = run_stages(stages).metrics, f"valid_{stages[-1].trainer.best_by}"
    return float(1 - metrics[key] if key in metrics else metrics["valid_bpb"])


def control_of(arguments: Sequence[str]) -> list[str] | None:
    """Its arguments: the keys that the study gives it, and the typed ones that do not concern the study's model."""
    groups = {each: re.split("[=./@]", each.lstrip("+~"))[0] for each in arguments}
    names_a_study = any(groups[each] == "experiment" and "," not in each for each in arguments)
    if not (names_a_study and (line := value_of("control", "train", arguments, _CHOOSE_A_STUDY))):
        return None
    typed = [
        f"{each}/control" if groups[each] == "run_dir" else each
        for each in arguments
        if groups[each] not in (*_CHOOSE_A_STUDY, *_CHOOSE_A_MODEL)
    ]
    by_key = {each.partition("=")[0]: each for each in ("hydra.mode=MULTIRUN", *line.split(), *typed)}
    return list(by_key.values())
