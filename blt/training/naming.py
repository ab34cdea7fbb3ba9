"""The folder of a run or sweep that names none."""

from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from blt.distributed import launch, slurm
from blt.errors import require
from blt.files import OUTPUTS, digest
from blt.formats.locating import new_run_name


def default_run_dir(stage: str, command: object) -> Path:
    """In a SLURM job, a `command` gets the same folder on every rank, and again after a requeue."""
    job = slurm.job_id()
    if job and (launch.is_launched() or not slurm.is_interactive()):
        names = (f"slurm-{job}" if number == 1 else f"slurm-{job}-{number}" for number in count(1))
        folders = (OUTPUTS / stage / name for name in names)
        return next(folder for folder in folders if _reserve(folder, digest(command)))
    require(
        not launch.is_launched(), "Under torchrun, name a run_dir, so that all ranks use the same folder."
    )
    return OUTPUTS / stage / new_run_name()


def _reserve(folder: Path, key: str) -> bool:
    """Whether `key` is the first to ask. No rename replaces a folder that holds a file, so this needs no lock."""
    owner = folder.with_name(f".{folder.name}.command")
    if not owner.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=folder.parent, prefix=".") as name:
            (draft := Path(name, "draft")).mkdir()
            (draft / key).touch()
            try:
                draft.rename(owner)
            except OSError:
                if not owner.exists():
                    raise
    return (owner / key).exists()
