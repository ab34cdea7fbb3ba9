"""Our model folder: config.json, model.safetensors (with the patcher) and a card. Sharded ranks write it together."""

import json
import math
import pickle
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save, save_file
from torch import Tensor, nn

from blt.config.plugins import target_of
from blt.config.schema import stable
from blt.distributed import ranks
from blt.distributed.launch import Mesh
from blt.distributed.sharding import held_rows, is_first_copy, local
from blt.errors import BLTError, first_line, require
from blt.formats.card import CARD, card_of, untrusted_code
from blt.formats.checkpoint import damaged_files
from blt.formats.lora_merge import plain_names
from blt.formats.weights import (
    BLANK,
    Piece,
    StoredModel,
    TensorFiles,
    Weights,
    check_undamaged,
    fill_in_checksum,
    filled,
    refuse_extra_tensors,
    stored_tensors,
    with_heads,
)
from blt.io.files import (
    atomic_folder,
    check_version,
    flush_to_disk,
    read_json,
    write_error,
    write_json,
    write_record,
)
from blt.models.base import Model
from blt.models.build import parse_model, skeleton
from blt.patching.base import Patcher, PatcherConfig
from blt.patching.entropy_model import EntropySource, EntropyTable
from blt.patching.kinds import parse_patcher
from blt.text import vocabulary

FORMAT_VERSION = 1


class CardFacts(NamedTuple):
    """What a model does not tell of itself."""

    rows: Mapping[str, str] = {}
    hub: Mapping[str, Any] = {}


_NO_FACTS = CardFacts()


def card_text(
    description: Mapping[str, Any], tensors: Mapping[str, Tensor], facts: CardFacts = _NO_FACTS
) -> str:
    own = (
        value for name, value in tensors.items() if name.startswith("model.") and value.is_floating_point()
    )
    return card_of(description, sum(each.numel() for each in own), *facts)


def write_tensors(
    folder: Path, tensors: Mapping[str, Tensor], name: str = "model.safetensors", **metadata: str
) -> None:
    """After config.json, whose permissions it takes: safetensors makes files that only the owner can read."""
    file = folder / name
    try:
        save_file({key: value.cpu().contiguous() for key, value in tensors.items()}, file, BLANK | metadata)
    except SafetensorError as error:
        raise write_error(file, error) from None
    fill_in_checksum(file)
    file.chmod((folder / "config.json").stat().st_mode)


def split_weights(folder: Path, size: int) -> None:
    """Into files of about `size` bytes, with the index that transformers and we read."""
    from huggingface_hub import split_torch_state_dict_into_shards

    tensors = load_file(folder / "model.safetensors")
    split = split_torch_state_dict_into_shards(tensors, max_shard_size=size)
    if split.is_sharded:
        for name, held in split.filename_to_tensors.items():
            write_tensors(folder, {each: tensors[each] for each in held}, name, format="pt")
        write_json(
            folder / "model.safetensors.index.json",
            {"metadata": split.metadata, "weight_map": split.tensor_to_filename},
        )
        (folder / "model.safetensors").unlink()


def describe(model: Model, patcher: Patcher | None, patch_size: float | None) -> dict[str, Any]:
    """What config.json holds."""
    rebuilt = skeleton(model.config)
    heads = {
        name: {
            "in_features": layer.in_features,
            "out_features": layer.out_features,
            "bias": layer.bias is not None,
        }
        for name, layer in model.named_children()
        if type(layer) is nn.Linear and not hasattr(rebuilt, name)
    }
    require(
        stored_tensors(with_heads(rebuilt, heads)).keys() == plain_names(stored_tensors(model)).keys()
        and type(rebuilt).forward is type(model).forward,
        f"{type(model).__name__} cannot be saved, since it differs from what its config builds by more than linear "
        "heads, and would not load. Make your changes in a model's constructor, and return that model from its "
        "config's build method.",
    )
    description = {"format_version": FORMAT_VERSION, "model": stable(model.config), "patch_size": patch_size}
    if (seed := vars(model).get("build_seed")) is not None:
        description["seed"] = seed
    return description | ({"heads": heads} if heads else {}) | _describe_patcher(patcher)


def named_as_stored(weights: Mapping[str, Tensor], patcher: Patcher | None) -> dict[str, Tensor]:
    parts = {"model": weights, "patcher": stored_tensors(patcher) if patcher else {}}
    return {f"{part}.{name}": value for part, tensors in parts.items() for name, value in tensors.items()}


def write_model_folder(
    folder: Path, description: dict[str, Any], tensors: Mapping[str, Tensor], facts: CardFacts = _NO_FACTS
) -> None:
    require(not folder.exists() or not any(folder.iterdir()), f"{folder} exists already. Name a new folder.")
    with atomic_folder(folder) as draft:
        write_record(draft / "config.json", description)
        write_tensors(draft, tensors)
        if "model" in description:
            (draft / CARD).write_text(card_text(description, tensors, facts), "utf-8")


def write_patcher_folder(folder: Path, patcher: Patcher, **notes: Any) -> None:
    """A patcher alone, as a run keeps it for resuming."""
    description = {"format_version": FORMAT_VERSION} | _describe_patcher(patcher) | notes
    write_model_folder(folder, description, named_as_stored({}, patcher))


def read_patcher_description(folder: Path) -> dict[str, Any]:
    description = read_json(folder / "config.json")
    require(
        not damaged_files(folder, description.get("checksums", {})),  # Where release 0.2.0 put them.
        f"{folder / 'model.safetensors'} is damaged: it does not match its checksum. Restore it from a copy.",
    )
    return description


def load_patcher_folder(folder: Path, trust_code: bool) -> Patcher:
    description = read_patcher_description(folder)
    check_trusted(description, folder, trust_code)
    return filled(*open_patcher(TensorFiles(folder), description), torch.device("cpu"), torch.float32)


def _describe_patcher(patcher: Patcher | None) -> dict[str, Any]:
    if patcher is None:
        return {"patcher": None}
    require(
        type(patcher.config) is not PatcherConfig
        and (target_of(type(patcher)) is None or hasattr(patcher.config, "target")),
        f"{type(patcher).__name__} cannot be saved, since it was not made from a config with a _target_.",
    )
    entropy = patcher.entropy_pass()
    inner = {"entropy_model": stable(entropy.model.config)} if entropy and entropy.model else {}
    return {"patcher": stable(patcher.config)} | inner


def open_model_folder(folder: Path, description: dict[str, Any], trust_code: bool) -> StoredModel:
    check_version(description, FORMAT_VERSION, folder / "config.json")
    check_trusted(description, folder, trust_code)
    config = parse_model(description.get("model"), f"{folder / 'config.json'}: model")
    files, seed = TensorFiles(folder), description.get("seed", 0)
    heads = description.get("heads", {})
    weights = Weights(files, with_heads(skeleton(config, seed), heads), lambda name: [Piece(f"model.{name}")])
    patcher = open_patcher(files, description) if config.needs_patches else None
    refuse_extra_tensors(weights, *(patcher[1:] if patcher else ()))
    return StoredModel(
        config,
        weights,
        patcher,
        description.get("patch_size"),
        seed,
        description.get("best", {}).get("step"),
        heads,
    )


def open_lightning_checkpoint(file: Path, trust_code: bool) -> StoredModel:
    """One that a stock Trainer wrote of `blt.lightning.Module`, which adds what a model folder holds."""
    check_undamaged(file)
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError) as error:
        raise BLTError(f"{file} is damaged, or holds more than tensors: {first_line(error)}") from None
    require("blt_model" in content, f"{file} was not saved from a blt.lightning.Module.")
    return open_model_folder(file, content["blt_model"], trust_code)


def check_trusted(description: dict[str, Any], folder: Path, trust_code: bool) -> None:
    named = untrusted_code(description)
    require(
        trust_code or not named,
        f"{folder} needs the code {', '.join(named)}. "
        "If you trust it, load with trust_code=True (trust_code=true on the command line).",
    )


@dataclass(frozen=True)
class _StoredInputs:
    files: TensorFiles
    description: dict[str, Any]
    calibration_tolerance: float = 0.0

    def entropy_source(self) -> EntropySource:
        values = self.description.get("entropy_model")
        origin = f"{self.files.folder / 'config.json'}: entropy_model"
        return skeleton(parse_model(values, origin)) if values else EntropyTable()

    def tokenizer(self, name: str, vocab_size: int) -> vocabulary.Tokenizer:
        tensor = "patcher.tokenizer_json"
        require(tensor in self.files.shapes, f"{self.files.folder}: the tensor {tensor} is missing.")
        try:
            return vocabulary.from_tensor(self.files.read(tensor))
        except Exception as error:  # The library raises nothing more specific.
            raise BLTError(
                f"The tokenizer in {self.files.files[tensor]} is damaged: {first_line(error)}"
            ) from None


def open_patcher(files: TensorFiles, description: dict[str, Any]) -> tuple[Patcher, Weights]:
    origin = files.folder / "config.json"
    config = parse_patcher(description.get("patcher"), f"{origin}: patcher")
    patcher = config.build(_StoredInputs(files, description))
    if config.fits_buffers:
        _adopt_fitted_buffers(patcher, files)
    else:
        require(not config.needs_sample, f"{origin}: patcher.threshold is missing.")
    return patcher, Weights(files, patcher, lambda name: [Piece(f"patcher.{name}")])


def _adopt_fitted_buffers(patcher: Patcher, files: TensorFiles) -> None:
    """`fit` may add a buffer, or give one any shape and type."""
    for stored in files.shapes:
        part, _, name = stored.partition(".")
        if part == "patcher" and "." not in name and name not in dict(patcher.named_parameters()):
            patcher.register_buffer(name, files.read(stored).clone())


def write_model_together(
    folder: Path,
    description: dict[str, Any],
    tensors: Mapping[str, Tensor],
    mesh: Mesh | None,
    facts: CardFacts = _NO_FACTS,
) -> None:
    """All ranks must call this. An earlier model in `folder` can be loaded until the new one replaces it."""
    with ExitStack() as scope:
        draft = ranks.on_first(lambda: scope.enter_context(atomic_folder(folder, file_by_file=True)))
        ranks.on_first(lambda: write_record(draft / "config.json", description))
        ranks.on_first(lambda: (draft / CARD).write_text(card_text(description, tensors, facts), "utf-8"))
        if mesh:
            _write_rows(draft / "model.safetensors", tensors, mesh)
            ranks.on_first(lambda: fill_in_checksum(draft / "model.safetensors"))
        else:
            write_tensors(draft, tensors)
        ranks.on_first(scope.close)


def _write_rows(file: Path, tensors: Mapping[str, Tensor], mesh: Mesh) -> None:
    header, starts = _layout(tensors)
    ranks.on_first(lambda: file.write_bytes(header))
    # Nodes take turns: on a network disk, two that write to one page at once can undo each other's bytes.
    for node in range(mesh.topology.nodes):
        failure = None
        if node == ranks.rank() // mesh.topology.per_node:
            try:
                _write_own_rows(file, tensors, starts)
            except OSError as error:
                failure = write_error(file, error)
        if failure := next(filter(None, ranks.gathered(failure)), None):
            raise failure


def _write_own_rows(file: Path, tensors: Mapping[str, Tensor], starts: Mapping[str, int]) -> None:
    with file.open("rb+") as stream:
        for name, tensor in tensors.items():
            if is_first_copy(tensor):
                row_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
                stream.seek(starts[name] + held_rows(tensor).start * row_bytes)
                stream.write(local(tensor).detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    flush_to_disk(file)


def _layout(tensors: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """A safetensors header, and where in the file each tensor starts. The library writes whole tensors only."""
    entries: dict[str, Any] = {}
    end = 0
    # The widest types come first, so that every tensor is aligned.
    for name, tensor in sorted(tensors.items(), key=lambda item: (-item[1].element_size(), item[0])):
        offsets = [end, end := end + tensor.numel() * tensor.element_size()]
        entries[name] = {"dtype": _type_name(tensor.dtype), "shape": tensor.shape, "data_offsets": offsets}
    text = json.dumps({"__metadata__": BLANK} | entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}


def _type_name(dtype: torch.dtype) -> str:
    return str(json.loads(save({"empty": torch.empty(0, dtype=dtype)})[8:])["empty"]["dtype"])
