"""Takes a run folder for one job."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from filelock import FileLock, Timeout

from blt.data.building import Corpus
from blt.errors import BLTError
from blt.formats.checkpoint import checkpoints_in
from blt.training.config import RunConfig
from blt.training.continuing import take_over
from blt.training.runs import LOCK_FILE, Run
from blt.training.stage_one import stage_one_flops


@contextmanager
def claimed(run: Run, config: RunConfig, corpora: Mapping[str, Corpus]) -> Iterator[None]:
    run.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run.folder / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise BLTError(
            f"Another job is training in {run.folder}. Stop it, or name another run_dir."
        ) from None
    with lock:
        if run.is_started:
            run.check_same_data(config, corpora)
        # A resume writes nothing until it is sure to go on.
        if not checkpoints_in(run.folder):
            run.start(config, corpora, stage_one_flops(config))
            if config.continue_from:
                take_over(run, config)
        yield
