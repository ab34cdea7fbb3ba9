"""`continue_from`: a new run that starts as a copy of another's checkpoint, and then simply resumes."""

import logging
import shutil
from contextlib import suppress
from dataclasses import asdict
from itertools import zip_longest
from pathlib import Path

from blt.data.rows import Quota, Start
from blt.errors import require
from blt.formats.checkpoint import DamagedCheckpoint, checkpoints_in, damaged_files, read_progress, step_of
from blt.formats.paths import locate, run_folder_of
from blt.io.files import atomic_folder, read_json, write_record
from blt.training.config import RunConfig
from blt.training.run_folder import STATE_KEYS, Run, own_run

log = logging.getLogger(__name__)


def source_checkpoint(name: str) -> Path:
    located = locate(name)
    run = Run(run_folder_of(located))
    saved = [located] if located.suffix == ".ckpt" else checkpoints_in(run.folder)
    require(
        run.is_started and saved and located.name != "best",
        f"continue_from needs a run or one of its checkpoints, and {name} has no optimizer state. "
        "To start from its weights alone, use init_from.",
    )
    return saved[-1]


def origin(name: str, run_dir: str | Path | None) -> Run:
    """The run that is continued; or, once it has begun, the new run itself, which then needs no other."""
    return own_run(run_dir, "continue_from", name) or Run(run_folder_of(source_checkpoint(name)))


def check_can_continue(config: RunConfig) -> None:
    name = str(config.continue_from)
    if own_run(config.run_dir, "continue_from", name):
        return
    checkpoint, trainer = source_checkpoint(name), config.trainer
    changed = Run(run_folder_of(checkpoint)).changes(config, STATE_KEYS)
    require(not changed, f"Cannot continue {name} with a changed {changed}.\nRestore it, or use init_from.")
    require(
        trainer.max_flops or trainer.max_passes or trainer.max_steps > step_of(checkpoint),
        f"{name} is at step {step_of(checkpoint)}, and trainer.max_steps counts from the first run's start. Raise it.",
    )


def take_over(run: Run, config: RunConfig) -> None:
    """Copies the patcher, the log, the best model and the checkpoint, which comes last and marks the copy as whole."""
    name = str(config.continue_from)
    checkpoint = _whole(source_checkpoint(name), may_go_back=locate(name).suffix != ".ckpt")
    source, step = Run(run_folder_of(checkpoint)), step_of(checkpoint)
    start = source.data_start
    if source.record["data"] != run.record["data"]:
        start = _start_of_other_data(source, run, config.rows_in(step))
        log.info(f"The data is not that of {source.folder}. Each new source starts at its first row.")
    best = source.folder / "best"
    has_best = best.exists() and read_json(best / "config.json")["best"]["step"] <= step
    for part in ("patcher", *["best"] * has_best):
        if (source.folder / part).exists() and not (run.folder / part).exists():
            with atomic_folder(run.folder / part) as draft:
                _copy_files(source.folder / part, draft)
    if (source.folder / "metrics.csv").exists():
        shutil.copyfile(source.folder / "metrics.csv", run.folder / "metrics.csv")
    log.info(f"Continuing from {checkpoint}.")
    write_record(
        run.folder / "run.json",
        run.record | {"continued_at": step, "changes": source.record["changes"], "data_start": asdict(start)},
    )
    run.note_changes(source.record["config"], config, step)
    with atomic_folder(run.folder / "checkpoints" / checkpoint.name) as draft:
        with suppress(FileNotFoundError):
            _copy_files(checkpoint, draft)
        require(
            checkpoint.exists(),
            f"Its run deleted {checkpoint} while it was being copied. Run the command again.",
        )
        if (progress := read_progress(draft)).get("stopped_early"):
            # The callback that stopped it would do so again at once.
            (draft / "callbacks.pt").unlink(missing_ok=True)
            progress["checksums"].pop("callbacks.pt", None)
            write_record(draft / "progress.json", progress | {"stopped_early": False})


def _start_of_other_data(source: Run, run: Run, row: int) -> Start:
    """A source that both runs have goes on where it was."""
    (digests, weights), start = zip(*source.record["data"], strict=True), source.data_start
    draws = zip_longest(Quota(weights).draws(row - start.row), start.draws, fillvalue=0)
    read = dict(zip(digests, map(sum, draws), strict=True))
    return Start(row, [read.get(digest, 0) for digest, _ in run.record["data"]])


def _whole(checkpoint: Path, may_go_back: bool) -> Path:
    damaged = ["progress.json"]
    with suppress(DamagedCheckpoint):
        if not (damaged := damaged_files(checkpoint, read_progress(checkpoint).get("checksums", {}))):
            return checkpoint
    others = [
        each for each in checkpoints_in(run_folder_of(checkpoint)) if step_of(each) < step_of(checkpoint)
    ]
    require(may_go_back and others, f"{checkpoint / damaged[0]} is damaged or gone. Name another checkpoint.")
    log.warning(f"Warning: {checkpoint / damaged[0]} is damaged, so the checkpoint before it is taken.")
    return _whole(others[-1], may_go_back)


def _copy_files(source: Path, target: Path) -> None:
    """Without their permissions, since a finished run may have been made read-only."""
    for file in source.iterdir():
        shutil.copyfile(file, target / file.name)
