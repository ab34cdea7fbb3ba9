"""Opens a model in whichever layout it has."""

from pathlib import Path

from blt.files import read_json
from blt.formats.folder import open_lightning_checkpoint, open_model_folder
from blt.formats.llama import open_llama
from blt.formats.locating import locate
from blt.formats.meta import open_meta
from blt.formats.run_folder import open_checkpoint, open_newest_checkpoint
from blt.formats.stored import StoredModel
from blt.formats.transformers import open_transformers


def open_model(name: str | Path, trust_code: bool = False) -> StoredModel:
    folder = locate(name)
    if folder.suffix == ".ckpt" and not (folder / "config.json").exists():
        return (open_lightning_checkpoint if folder.is_file() else open_checkpoint)(folder, trust_code)
    if folder.name == "checkpoints" and (folder.parent / "run.json").exists():
        return open_newest_checkpoint(folder.parent, trust_code)
    if not (folder / "config.json").exists():
        return open_meta(folder)
    description = read_json(folder / "config.json")
    if "model_type" in description:
        return (open_transformers if description["model_type"] == "blt" else open_llama)(folder, description)
    if "args" in description:
        return open_meta(folder)
    return open_model_folder(folder, description, trust_code)
