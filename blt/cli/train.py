"""`python train.py`: one stage or both, alone or in a sweep."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from blt import ranks
from blt.cli.composing import run_with_hydra
from blt.cli.rank import run_on_ranks
from blt.cli.stages import stages_of
from blt.errors import require
from blt.files import digest
from blt.schema import plain
from blt.training import launch
from blt.training.config import RunConfig
from blt.training.construction import check_fits
from blt.training.runs import Run

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    run_with_hydra("train", arguments, job)


def job(values: dict[str, Any], overrides: Sequence[str], sweep_folder: Path | None) -> float:
    """Returns the last stage's bits per byte, which is what Optuna minimises."""
    if sweep_folder:
        values = values | {"run_dir": sweep_folder, "sweep_dir": sweep_folder.parent}
    return _run(stages_of(values, overrides))


def _run(stages: list[RunConfig]) -> float:
    for config in stages:
        check_fits(config)
    *earlier, last = stages
    if not (last.sweep_dir and Run(last.run_dir).is_finished):
        Run(last.run_dir).check_can_hold(last)
    for first in earlier:
        if first.sweep_dir:
            first = replace(first, run_dir=first.sweep_dir / f"entropy_lm-{_identity(first)}")
            last = replace(last, entropy_model=str(first.run_dir))
        _train_unless_finished(first)
    _train_unless_finished(last)
    return float(Run(last.run_dir).metrics["valid_bpb"])


def _identity(config: RunConfig) -> str:
    """Jobs that agree on this share their stage 1."""
    values, trainer = plain(config), config.trainer
    lengths = (trainer.max_steps, trainer.max_flops, trainer.batch_bytes, trainer.precision)
    return digest([values[key] for key in ("seed", "data", "model", "optimizer")], lengths)[:8]


def _train_unless_finished(config: RunConfig) -> None:
    run = Run(config.run_dir)

    def train() -> None:
        if not run.is_finished:
            run_on_ranks("train", plain(config), config.trainer)
            return
        run.check_same(config)
        changed = run.changes(config, ("data", "optimizer", "trainer.max_steps", "trainer.max_flops"))
        require(
            not changed,
            f"The run in {run.folder} has finished, with another {changed}. Name another run_dir.",
        )
        log.info(f"{run.folder} has finished already.")

    if config.sweep_dir is None:
        train()
        return
    # Jobs take turns, so that one trains a shared stage and the others find it done.
    with ExitStack() as turn:
        lock = FileLock(config.run_dir.with_name(f".{config.run_dir.name}.lock"))
        if launch.is_launched():
            launch.join(config.trainer)

        def try_for_a_minute() -> bool:
            with suppress(Timeout):
                turn.enter_context(lock.acquire(timeout=60))
            return lock.is_locked

        # The other ranks wait in a collective, which would time out during a long stage.
        while not ranks.on_first(try_for_a_minute):
            pass
        train()
