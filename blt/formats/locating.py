"""From what the user names (a run, a model folder or a hub id) to a folder of weights."""

import re
import time
import uuid
from pathlib import Path

from blt.errors import BLTError, first_line, require

OUTPUTS = Path("outputs")


def new_run_name() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"


def locate(name: str | Path) -> Path:
    path = Path(name).expanduser()
    if not path.exists():
        like_hub_id = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)
        require(like_hub_id and path.parent != OUTPUTS and not path.parent.is_dir(), f"No such model: {name}")
        return _download(str(name))
    if path.is_file():
        require(path.suffix == ".ckpt", f"{path} is a file. Name the folder of a run or a model.")
        return path
    if not _holds_model(path):
        # The run of the last stage, where the folder holds both.
        path = next((path / stage for stage in ("blt", "entropy_lm") if (path / stage).is_dir()), path)
        require(
            (path / "model").is_dir() or not (path / "run.json").exists(),
            f"The run in {path} has not finished. Resume it: run its command with the same run_dir.",
        )
        require(
            _holds_model(path / "model"), f"{path} holds no model: there is no config.json or params.json."
        )
        return path / "model"
    return path


def _holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "params.json").exists()


def _download(repository: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError

    try:
        wanted = ["*.json", "model*.safetensors", "entropy_model/*"]
        folder = Path(snapshot_download(repository, allow_patterns=wanted))
        if not any(folder.glob("*.safetensors")):
            snapshot_download(repository, allow_patterns=["consolidated.pth"])
    except GatedRepoError:
        raise BLTError(
            f"{repository} is gated. Ask for access at https://huggingface.co/{repository}, "
            "then log in with `hf auth login`."
        ) from None
    except Exception as error:  # Whatever the HTTP client raises.
        raise BLTError(
            f"{repository} is neither a folder nor a model on the hub: {first_line(error)}"
        ) from None
    return folder
