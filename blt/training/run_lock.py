"""Takes a run folder for one job."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from blt.data.build import Corpus
from blt.errors import require
from blt.formats.checkpoint import checkpoints_in
from blt.io.locking import Lock
from blt.training.config import RunConfig
from blt.training.continue_from import take_over
from blt.training.entropy_model import stage_one_flops
from blt.training.run_folder import LOCK_FILE, Run


@contextmanager
def run_lock(run: Run, config: RunConfig, corpora: Mapping[str, Corpus]) -> Iterator[None]:
    lock = Lock(run.folder / LOCK_FILE)
    is_free = lock.acquire_unless_in_use()
    require(
        is_free,
        f"Another job is training in {run.folder}. Stop it, or name another run_dir.\n"
        f"If no such job is running, remove {lock.file}.",
    )
    try:
        if run.is_started:
            run.check_same_data(config, corpora)
        # A resume writes nothing until it is sure to go on.
        if not checkpoints_in(run.folder):
            run.start(config, corpora, stage_one_flops(config))
            if config.continue_from:
                take_over(run, config)
        yield
    finally:
        lock.release()
