"""Finds the entropy model that a run patches with, and what it cost."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from blt.data.build import Corpus
from blt.data.entropy_store import weights_digest
from blt.errors import BLTError, require
from blt.formats.checkpoint import checkpoints_in, read_progress
from blt.formats.folder import load_patcher_folder
from blt.formats.load import open_model
from blt.formats.paths import locate, run_folder_of
from blt.io.files import digest, read_json, write_record
from blt.io.locking import locked
from blt.models.build import parse_model
from blt.nn.config import UnknownCost
from blt.patching.entropy_model import fits_a_table
from blt.training.config import RunConfig
from blt.training.continue_from import origin
from blt.training.run_folder import Run, data_identity, newest_finished, own_run


class NoEntropyModel(BLTError):
    pass


def needs_entropy_model(config: RunConfig) -> bool:
    """Whether stage 1 must come from somewhere other than `init_from`."""
    if (
        not (config.patcher and config.patcher.needs_entropy_model)
        or config.keeps_patcher
        or config.continue_from
    ):
        return False
    if config.init_from and own_run(config.run_dir, "init_from", config.init_from):
        return False  # The run has its patcher already.
    return not (config.init_from and open_model(config.init_from, config.trust_code).entropy_pass())


def find_entropy_model(config: RunConfig, corpora: Mapping[str, Corpus]) -> str | None:
    """The one named, the one that the run or its sweep began with, or the newest for this data."""
    run = Run(config.run_dir)
    named = config.entropy_model and str(locate(config.entropy_model, takes_stage_one=True).resolve())
    if run.is_started and (config.run_dir / "patcher").exists():
        recorded: str | None = run.record["config"]["entropy_model"]
        require(
            named in (None, recorded) or _is_the_kept_entropy_model(str(named), config),
            f"Cannot resume {run.folder} with a changed entropy_model (was {recorded}, now {named}).",
        )
        return named or recorded
    if not (config.patcher and config.patcher.needs_entropy_model):
        return None
    if named or not needs_entropy_model(config):
        return named
    if config.sweep_dir is None:
        return _newest_entropy_model(config, corpora)
    choice = config.sweep_dir / f"entropy_model-{digest(data_identity(corpora), config.smoke)}.json"
    with locked(choice.with_suffix(".lock")):
        if not choice.exists():
            write_record(choice, {"entropy_model": _newest_entropy_model(config, corpora)})
    return str(read_json(choice)["entropy_model"])


def _is_the_kept_entropy_model(name: str, config: RunConfig) -> bool:
    """By its weights, since folders get moved."""
    kept = load_patcher_folder(config.run_dir / "patcher", config.trusts_kept_patcher).entropy_pass()
    source = open_model(name, config.trust_code).load_entropy_source(torch.device("cpu"))
    return kept is None or weights_digest(kept.source) == weights_digest(source)


def _newest_entropy_model(config: RunConfig, corpora: Mapping[str, Corpus]) -> str:
    data = {corpus.train.digest for corpus in corpora.values()}
    found = newest_finished(
        lambda run: (
            run.record["config"]["stage"] == "entropy_lm"
            and run.training_digests == data
            and (config.smoke or not run.record["config"]["smoke"])
        )
    )
    if found is None:
        raise NoEntropyModel(
            "No finished entropy model for this data under outputs/ (smoke runs serve only smoke runs).\n"
            "Train one with `python train.py stage=entropy_lm` and the same data keys, or name one with entropy_model=DIR."
        )
    return str((found.folder / "model").resolve())


def stage_one_flops(config: RunConfig) -> float | None:
    """What training the run's entropy model cost: 0 if no run made it, and None if its run could not count."""
    run = Run(config.run_dir)
    if run.is_started and (config.run_dir / "patcher").exists():
        return _recorded_flops(run, config.entropy_model)
    if config.continue_from:
        return _recorded_flops(origin(config.continue_from, None))
    return _flops_of(config.entropy_model)


def _flops_of(entropy_model: str | None) -> float | None:
    located = Path(entropy_model or "")
    run = Run(run_folder_of(located))
    if not (entropy_model and run.is_started):
        return 0.0
    if run.record["config"]["patcher"]:
        return _recorded_flops(run)  # A patched model lends only the entropy model inside it.
    flops: float | None
    if located.suffix != ".ckpt" and run.is_finished:
        flops = run.metrics["total_flops"]
    else:
        saved = [located] if located.suffix == ".ckpt" else checkpoints_in(run.folder)
        flops = read_progress(saved[-1])["totals"]["flops"] or None if saved else None
    return flops


def _recorded_flops(run: Run, entropy_model: str | None = None) -> float | None:
    record = run.record
    if "stage_one_flops" in record:
        flops: float | None = record["stage_one_flops"]
        return flops
    # A run of version 1 has only the path, and the project's folder may have moved since.
    if not (name := entropy_model or record["config"]["entropy_model"]):
        return 0.0
    path = Path(name)
    if not path.exists() and path.is_relative_to(record["working_dir"]):
        path = path.relative_to(record["working_dir"])
    return _flops_of(str(path))


def planned_entropy_flops(config: RunConfig, entropy_model: dict[str, Any] | None) -> float:
    """Per byte, of the entropy model that is named, or else of one with the config `entropy_model`."""
    if not (config.patcher and config.patcher.needs_entropy_model):
        return 0.0
    named = config.entropy_model or config.init_from
    stored = open_model(locate(named, takes_stage_one=True), config.trust_code) if named else None
    try:
        if stored and (entropy := stored.entropy_pass()):
            return entropy.flops_per_byte()
        model = (
            stored.config if stored and not stored.patcher else parse_model(entropy_model, "entropy.model")
        )
        return 0.0 if fits_a_table(model) else model.flops_per_byte(1.0)
    except UnknownCost as missing:
        raise BLTError(f"The entropy model's FLOPs are unknown. For a plan, define {missing}.") from None
