"""Opens a model in whichever layout it has. For a checkpoint, the run that it lies in has the config and the patcher."""

import logging
from pathlib import Path

from blt.errors import require
from blt.formats.checkpoint import CheckpointTensors, DamagedCheckpoint, checkpoints_in
from blt.formats.folder import (
    check_trusted,
    open_lightning_checkpoint,
    open_model_folder,
    open_patcher,
    read_patcher_description,
)
from blt.formats.llama import open_llama
from blt.formats.lora_merge import MergedTensors
from blt.formats.meta import open_meta
from blt.formats.paths import locate
from blt.formats.transformers import open_transformers
from blt.formats.weights import Piece, StoredModel, TensorFiles, Weights
from blt.io.files import read_json
from blt.models.build import parse_model, skeleton

log = logging.getLogger(__name__)


def open_model(name: str | Path, trust_code: bool = False) -> StoredModel:
    folder = locate(name)
    if folder.suffix == ".ckpt" and not (folder / "config.json").exists():
        return (open_lightning_checkpoint if folder.is_file() else open_checkpoint)(folder, trust_code)
    if folder.name == "checkpoints" and (folder.parent / "run.json").exists():
        return open_newest_checkpoint(folder.parent, trust_code)
    if not (folder / "config.json").exists():
        return open_meta(folder)
    description = read_json(folder / "config.json")
    if "model_type" in description and "format_version" not in description:
        return (open_transformers if description["model_type"] == "blt" else open_llama)(folder, description)
    if "args" in description:
        return open_meta(folder)
    return open_model_folder(folder, description, trust_code)


def open_checkpoint(checkpoint: Path, trust_code: bool) -> StoredModel:
    run = checkpoint.absolute().parents[1]
    require(
        (run / "run.json").exists(),
        f"{checkpoint} is not in its run's folder, which has its config and patcher. Put it back; or to move a "
        "model by itself, use blt.load(…).save(folder).",
    )
    tensors, recorded = CheckpointTensors(checkpoint), read_json(run / "run.json")["config"]
    description = read_patcher_description(run / "patcher") if recorded["patcher"] else {}
    check_trusted(description | {"model": recorded["model"]}, checkpoint, trust_code)
    config, totals = parse_model(recorded["model"], f"{run / 'run.json'}: model"), tensors.progress["totals"]
    seed = recorded["seed"] if recorded.get("inherited_seed") is None else recorded["inherited_seed"]
    plain = MergedTensors(tensors, recorded["optimizer"].get("lora_scale", 1.0))
    positions, patches = (totals[key] - totals.get(f"early_{key}", 0) for key in ("positions", "patches"))
    return StoredModel(
        config,
        Weights(plain, skeleton(config, seed), lambda name: [Piece(f"model.{name}")]),
        open_patcher(TensorFiles(run / "patcher"), description) if description else None,
        positions / patches if patches else None,
        seed,
        tensors.progress["step"],
    )


def open_newest_checkpoint(run: Path, trust_code: bool) -> StoredModel:
    """The newest that is whole. The run may be saving and deleting checkpoints meanwhile."""
    damaged: dict[Path, DamagedCheckpoint] = {}
    while candidates := [each for each in checkpoints_in(run) if each not in damaged]:
        try:
            stored = open_checkpoint(candidates[-1], trust_code)
        except DamagedCheckpoint as error:
            if candidates[-1].exists():
                damaged[candidates[-1]] = error
            continue
        for error_found in damaged.values():
            log.warning(f"Warning: {error_found}")
        log.info(f"{run} has not finished, so this is its checkpoint {candidates[-1].name}.")
        return stored
    require(damaged, f"The run in {run} has not saved a checkpoint yet.")
    raise next(iter(damaged.values()))
