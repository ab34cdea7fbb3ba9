"""Runs a list of stages, one after another. Within a sweep, jobs share the earlier ones."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from blt.config.plugins import import_quickly
from blt.config.schema import stable
from blt.distributed import launch, ranks, slurm
from blt.distributed.spawn import packed, run_on_ranks, will_spawn
from blt.errors import require
from blt.io.console import quieten_lightning
from blt.io.files import digest
from blt.io.locking import Lock
from blt.training.config import Additions, RunConfig
from blt.training.corpora import build_corpora
from blt.training.model import check_fits
from blt.training.run_folder import Run, data_identity

log = logging.getLogger(__name__)


def run_stages(stages: Sequence[RunConfig], additions: Additions | None = None) -> Run:
    """Each stage is the next one's entropy model. Returns the last, which gets the `additions`."""
    *earlier, last = stages
    additions = additions or Additions()
    slurm.require_even_nodes()
    for config in stages:
        check_fits(config)
    if (
        last.callbacks
        or last.loggers
        or last.watch.tasks
        or last.logger.name != "csv"
        or additions != Additions()
    ):
        import_quickly("blt.training.fit").check_additions(last, additions.callbacks, additions.loggers)
    for each in (*additions.callbacks, *additions.loggers) if will_spawn(last.trainer) else ():
        packed(each)
    # A requeued job starts its script again, and so meets the runs that it has finished.
    if not ((last.sweep_dir or slurm.is_requeued()) and Run(last.run_dir).is_finished):
        Run(last.run_dir).check_can_hold(last)
    for config in earlier:
        if config.sweep_dir:
            config = replace(config, run_dir=config.sweep_dir / f"{config.stage}-{sharing_key(config)}")
        _train_unless_finished(config, Additions(), is_last=False)
        last = replace(last, entropy_model=str(config.run_dir))
    _train_unless_finished(last, additions, is_last=True)
    return Run(last.run_dir, is_own=True)


def sharing_key(config: RunConfig) -> str:
    """Jobs of a sweep that agree on this share the stage."""
    trainer = config.trainer
    lengths = (trainer.max_steps, trainer.max_flops, trainer.batch_bytes, trainer.precision)
    return digest(
        stable([config.seed, config.data, config.model, config.optimizer]),
        lengths,
        *filter(None, [trainer.max_passes]),
    )[:8]


def _train_unless_finished(config: RunConfig, additions: Additions, is_last: bool) -> None:
    run = Run(config.run_dir)
    with _turn_in_a_sweep(config):
        if not run.is_finished:
            run_on_ranks(partial(_train, config, additions, is_last), config.trainer)
            return
    run.check_same(config)
    changed = run.changes(
        config, ("optimizer", "trainer.max_steps", "trainer.max_flops", "trainer.max_passes")
    )
    # The files may have moved, so it is their content that must be the same.
    if (moved := run.changes(config, ("data",))) and run.record["data"] != data_identity(
        build_corpora(config)
    ):
        changed = moved
    require(
        not changed, f"The run in {run.folder} has finished, with another {changed}. Name another run_dir."
    )
    log.info(f"{run.folder} has finished already.")


def _train(config: RunConfig, additions: Additions, is_last: bool) -> None:
    stage = import_quickly("blt.training.fit")  # A process that only starts ranks never needs Lightning.
    quieten_lightning()
    with ranks.progress_bars(config.trainer.progress_bar):
        stage.train(config, additions, is_last)


@contextmanager
def _turn_in_a_sweep(config: RunConfig) -> Iterator[None]:
    """Jobs take turns, so that one trains a shared stage and the others find it done."""
    with ExitStack() as turn:
        if config.sweep_dir:
            lock = Lock(config.run_dir.with_name(f".{config.run_dir.name}.lock"))
            if launch.is_launched():
                launch.join(config.trainer)

            def try_for_a_minute() -> bool:
                if is_ours := lock.acquire(seconds=60):
                    turn.callback(lock.release)
                return is_ours

            # The other ranks wait in a collective, which would time out during a long stage.
            while not ranks.on_first(try_for_a_minute):
                pass
        yield
