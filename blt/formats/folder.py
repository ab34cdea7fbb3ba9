"""Our model folder: config.json and model.safetensors, which hold the patcher too."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from blt.errors import require
from blt.files import atomic_folder, check_version, write_json
from blt.formats.stored import StoredModel, skeleton
from blt.formats.tensors import Piece, TensorFiles, Weights, refuse_extra_tensors
from blt.models.base import ModelConfig
from blt.models.byte_lm import ByteLM, ByteLMConfig
from blt.models.kinds import MODEL_KINDS
from blt.patching import vocabulary
from blt.patching.base import Patcher
from blt.patching.custom import CustomConfig
from blt.patching.entropy import EntropyConfig, EntropyPatcher, EntropyTable
from blt.patching.kinds import PATCHER_KINDS, from_config_alone, with_tokenizer
from blt.patching.subword import SubwordConfig
from blt.patching.tokenization import TokenizationConfig
from blt.schema import parse, parse_kind, plain

FORMAT_VERSION = 1


def write_tensors(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """After config.json, whose permissions it takes: safetensors makes files that only the owner can read."""
    file = folder / "model.safetensors"
    try:
        save_file({name: value.cpu().contiguous() for name, value in tensors.items()}, file, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(f"Cannot write {file}: {error}") from None
    file.chmod((folder / "config.json").stat().st_mode)


def write_model_folder(
    folder: Path,
    config: ModelConfig,
    weights: Mapping[str, Tensor],
    patcher: Patcher | None,
    patch_size: float | None = None,
) -> None:
    require(not folder.exists() or not any(folder.iterdir()), f"{folder} exists already. Name a new folder.")
    description = {"format_version": FORMAT_VERSION, "model": plain(config), "patch_size": patch_size}
    tensors = {f"model.{name}": value for name, value in weights.items()}
    with atomic_folder(folder) as draft:
        write_json(draft / "config.json", description | _describe(patcher))
        write_tensors(draft, tensors | _patcher_tensors(patcher))


def write_patcher_folder(folder: Path, patcher: Patcher) -> None:
    """A patcher alone, as a run keeps it for resuming."""
    with atomic_folder(folder) as draft:
        write_json(draft / "config.json", {"format_version": FORMAT_VERSION} | _describe(patcher))
        write_tensors(draft, _patcher_tensors(patcher))


def _describe(patcher: Patcher | None) -> dict[str, Any]:
    if patcher is None:
        return {"patcher": None}
    require(
        type(patcher.config) is PATCHER_KINDS[patcher.config.kind],
        f"{type(patcher).__name__} cannot be saved, since it was not made from a config with a _target_.",
    )
    if isinstance(patcher, EntropyPatcher) and isinstance(patcher.source, ByteLM):
        return {"patcher": plain(patcher.config), "entropy_model": plain(patcher.source.config)}
    return {"patcher": plain(patcher.config)}


def _patcher_tensors(patcher: Patcher | None) -> dict[str, Tensor]:
    return {} if patcher is None else patcher.state_dict(prefix="patcher.")


def open_model_folder(folder: Path, description: dict[str, Any], trust_code: bool) -> StoredModel:
    check_version(description, FORMAT_VERSION, folder / "config.json")
    config = parse_kind(MODEL_KINDS, description.get("model"), f"{folder / 'config.json'}: model")
    files = TensorFiles(folder)
    weights = Weights(files, skeleton(config), lambda name: [Piece(f"model.{name}")])
    patcher = open_patcher(files, description, trust_code) if config.needs_patches else None
    refuse_extra_tensors(weights, *(patcher[1:] if patcher else ()))
    return StoredModel(config, weights, patcher, description.get("patch_size"))


def open_patcher(
    files: TensorFiles, description: dict[str, Any], trust_code: bool
) -> tuple[Patcher, Weights]:
    origin = files.folder / "config.json"
    config = parse_kind(PATCHER_KINDS, description.get("patcher"), f"{origin}: patcher")
    patcher: Patcher
    if isinstance(config, EntropyConfig):
        require(config.threshold is not None, f"{origin}: patcher.threshold is missing.")
        stack = description.get("entropy_model")
        with torch.device("meta"):
            source = (
                ByteLM(parse(ByteLMConfig, stack, f"{origin}: entropy_model")) if stack else EntropyTable()
            )
        patcher = EntropyPatcher(config, source)
    elif isinstance(config, SubwordConfig | TokenizationConfig):
        name = "patcher.tokenizer_json"
        require(name in files.shapes, f"{files.folder}: the tensor {name} is missing.")
        patcher = with_tokenizer(config, vocabulary.from_tensor(files.read(name)))
    else:
        if isinstance(config, CustomConfig):
            require(
                trust_code,
                f"{files.folder} patches with the code {config.target}. "
                "If you trust it, load with trust_code=True (trust_code=true on the command line).",
            )
        patcher = from_config_alone(config)
    return patcher, Weights(files, patcher, lambda name: [Piece(f"patcher.{name}")])
