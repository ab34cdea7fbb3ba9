"""Carries a sweep's jobs through SLURM's time limit, under Hydra's submitit launcher."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.plugins.config_source import ConfigLoadError

from blt.errors import BLTError

_MOST_REQUEUES = 100
_SECONDS_TO_REQUEUE = 60


def set_default_requeues(can_resume: bool) -> None:
    """The launcher's own default is none, after an hour."""
    Plugins.instance()  # Stores the launcher's config, if it is installed.
    store, group, name = ConfigStore.instance(), "hydra/launcher", "submitit_slurm"
    with suppress(ConfigLoadError):
        stored = store.load(f"{group}/{name}.yaml")
        stored.node.max_num_timeout = _MOST_REQUEUES if can_resume else 0
        store.store(name, stored.node, group, provider=stored.provider)


@contextmanager
def requeued_once_saved() -> Iterator[None]:
    """Training keeps SIGUSR2 from submitit until it has saved, since submitit's handler ends the job at once."""
    if "SUBMITIT_FOLDER" not in os.environ:
        yield
        return
    from submitit.core.utils import UncompletedJobError

    try:
        try:
            yield
        except SystemExit as stop:
            if stop.code == 128 + signal.SIGUSR2:
                signal.raise_signal(signal.SIGUSR2)
                _wait_for_the_first_task()
            raise
    except UncompletedJobError:
        raise BLTError(
            "It has reached its time limit, and has no requeue left. Raise hydra.launcher.timeout_min or "
            "max_num_timeout, and run the sweep again with its run_dir."
        ) from None


def _wait_for_the_first_task() -> None:
    """Only that one requeues, and SLURM may kill it as soon as another fails."""
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    time.sleep(_SECONDS_TO_REQUEUE)
