"""From what the user names (a run, a model folder or a hub id) to a folder of weights."""

import re
import time
import uuid
from contextlib import suppress
from functools import partial
from pathlib import Path

from blt.errors import BLTError, first_line, require
from blt.formats.checkpoint import checkpoint_name, checkpoints_in
from blt.io.files import OUTPUTS


def new_run_name() -> str:
    return f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{uuid.uuid4().hex[:4]}"


def locate(name: str | Path, takes_stage_one: bool = False) -> Path:
    """A model folder, a checkpoint, or for a run that has no model yet its folder of checkpoints."""
    path = _within_a_run(Path(name).expanduser())
    inner = last_stage(path) if path.is_dir() else path
    require(
        takes_stage_one
        or inner.parts.count("entropy_lm") == Path(name).expanduser().parts.count("entropy_lm"),
        f"{name} has not reached stage 2, so it has no BLT yet. Resume it; or for its entropy model, name {inner}.",
    )
    if not path.exists():
        if path.parent.name == "checkpoints":
            kept = ", ".join(each.name for each in checkpoints_in(path.parent.parent))
            raise BLTError(f"There is no checkpoint {name}. The run has {kept or 'none'}.")
        like_hub_id = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?", name)
        require(like_hub_id and path.parent != OUTPUTS and not path.parent.is_dir(), f"No such model: {name}")
        return _download(str(name))
    require(
        path.is_dir() or path.suffix == ".ckpt", f"{path} is a file. Name the folder of a run or a model."
    )
    if path.suffix == ".ckpt" or _holds_model(path):
        return path
    run = last_stage(path.parent if path.name == "checkpoints" else path)
    if (run / "run.json").exists() and not ((run / "metrics.json").exists() and _holds_model(run / "model")):
        # Its model folder may be there already, and yet be written again if the run is resumed.
        if checkpoints_in(run):
            return run / "checkpoints"
        require(_holds_model(run / "model"), f"The run in {run} has not saved a checkpoint yet.")
    require(_holds_model(run / "model"), f"{path} holds no model: there is no config.json or params.json.")
    return run / "model"


def last_stage(folder: Path) -> Path:
    """The folder itself, unless it holds the runs of both stages."""
    return next((folder / stage for stage in ("blt", "entropy_lm") if (folder / stage).is_dir()), folder)


def _within_a_run(path: Path) -> Path:
    """The folder of both stages stands for the last one's, and a step may be written without leading zeros."""
    if path.exists():
        return path
    if path.name == "best":
        return last_stage(path.parent) / "best"
    if path.parent.name == "checkpoints" and (step := re.fullmatch(r"step_(\d+)\.ckpt", path.name)):
        return last_stage(path.parent.parent) / "checkpoints" / checkpoint_name(int(step[1]))
    return path


def run_folder_of(located: Path) -> Path:
    """Where the run would be that made what `locate` has found."""
    return (
        located.parent.parent
        if located.parent.name == "checkpoints" and located.suffix == ".ckpt"
        else located.parent
    )


def _holds_model(folder: Path) -> bool:
    return (folder / "config.json").exists() or (folder / "params.json").exists()


def hub_commit(located: Path) -> str | None:
    """Of a folder that `locate` has downloaded."""
    return located.name if located.parent.name == "snapshots" else None


def _download(name: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    repository, _, revision = name.partition("@")
    download = partial(snapshot_download, repository, revision=revision or None)
    try:
        wanted = ["*.json", "chat_template.jinja", "model*.safetensors", "entropy_model/*"]
        folder = Path(download(allow_patterns=wanted))
        if not any(folder.glob("*.safetensors")):
            download(allow_patterns=["consolidated.pth"])
    except GatedRepoError:
        raise BLTError(
            f"{repository} is gated. Ask for access at https://huggingface.co/{repository}, "
            "then log in with `hf auth login`."
        ) from None
    except RevisionNotFoundError:
        raise BLTError(f"{repository} has no branch, tag or commit {revision}.") from None
    except RepositoryNotFoundError:
        raise BLTError(
            f"{name} is neither a folder nor a model on the hub. If it is private, log in with `hf auth login`."
        ) from None
    except Exception as error:  # Whatever the HTTP client raises.
        raise BLTError(
            f"There is no folder {name}, and downloading it from the hub failed: {first_line(error.__cause__ or error)}"
        ) from None
    if not (folder / "README.md").exists():
        with suppress(Exception):  # Only cards need it, and a cache that lacks it must still serve offline.
            download(allow_patterns=["README.md"])
    return folder
