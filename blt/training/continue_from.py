"""`continue_from`: a new run that starts as a copy of another's checkpoint, and then simply resumes."""

import logging
import shutil
from contextlib import suppress
from copy import deepcopy
from dataclasses import asdict, fields, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from blt.config import Request
from blt.config.plugins import TRUSTED_TARGETS, targets_in
from blt.data.rows import Quota, Start
from blt.distributed.launch import Hardware
from blt.errors import require
from blt.formats.checkpoint import DamagedCheckpoint, checkpoints_in, damaged_files, read_progress, step_of
from blt.formats.paths import locate, run_folder_of
from blt.io.files import atomic_folder, read_json, write_record
from blt.training.config import RunConfig
from blt.training.run_folder import STATE_KEYS, Run, own_run

log = logging.getLogger(__name__)

_INHERITED = (
    "seed",
    "data",
    "model",
    "patcher",
    "optimizer",
    "trainer",
    "schedule",
    "objective",
    "entropies",
    "smoke",
)
_OF_THE_MACHINE = {field.name for field in fields(Hardware)} | {"progress_bar"}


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


def with_inherited_values(request: Request) -> Request:
    """What the command does not set is as in the run that it continues, but for the hardware."""
    values = dict(request.values)
    run = origin(values["continue_from"], values["run_dir"])
    recorded = run.config_from_here()
    recorded["trainer"] = {
        key: value for key, value in recorded["trainer"].items() if key not in _OF_THE_MACHINE
    }
    if any(request.sets(f"trainer.{key}") for key in ("max_steps", "max_flops", "max_passes")):
        recorded["trainer"] |= {"max_flops": None, "max_passes": None}
    for key in _INHERITED:
        is_chosen = key in request.typed and key != "trainer"
        if not (is_chosen or request.sets(f"{key}._target_")) and recorded.get(key) is not None:
            values[key] = _overlaid(recorded[key], request.values[key], key, request)
    if recorded["patcher"] is None and not {"model", "patcher"} & request.typed:
        values["patcher"] = None  # Or the default one would take the place of a model's router.
    values["inherited_seed"] = recorded.get("inherited_seed")
    values["trainer"] = request.values["trainer"] | values["trainer"]
    trusted = {*targets_in(request.values), *TRUSTED_TARGETS}
    code = {*targets_in(values), (values["patcher"] or {}).get("target")} - trusted - {None}
    require(
        values["trust_code"] or not code,
        f"{run.folder} needs the code {', '.join(sorted(map(str, code)))}. If you trust it, add trust_code=true.",
    )
    starts = ("init_from", "latent_from", "recalibrate", "entropy_model")
    request.warn_of_unused(dict.fromkeys(starts, "continue_from gives the weights and the patcher"))
    stage = recorded["stage"] if values["stage"] == "both" and recorded["stage"] != "blt" else values["stage"]
    values |= {
        "stage": stage,
        "init_from": None,
        "latent_from": None,
        "recalibrate": False,
        "entropy_model": None,
    }
    return replace(request, values=values)


def _overlaid(recorded: Any, asked: Any, key: str, request: Request) -> Any:
    if not (isinstance(recorded, dict) and isinstance(asked, dict)):
        is_set = any(f"{each}.".startswith(f"{key}.") for each in request.typed | request.in_files)
        return asked if is_set else recorded
    merged = deepcopy(recorded)
    for name, value in asked.items():
        inner = f"{key}.{name}"
        if name in merged:
            merged[name] = value if inner in request.typed else _overlaid(merged[name], value, inner, request)
        elif request.sets(inner):
            merged[name] = value
    return merged
