"""Run folders: starting or resuming one, and finding finished ones."""

import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from blt.data.building import Corpus
from blt.distributed import launch
from blt.errors import BLTError, require
from blt.files import atomic_file, check_version, read_json, write_json
from blt.formats.locating import OUTPUTS, new_run_name
from blt.identity import changes
from blt.inference.language_model import LanguageModel, load
from blt.schema import plain
from blt.training.config import RunConfig

FORMAT_VERSION = 1
LOCK_FILE = ".lock"

# A resumed run must agree on these, since its weights, optimizer state or batches depend on them.
_FIXED_KEYS = (
    *("stage", "seed", "model", "patcher", "init_from", "recalibrate", "latent_from", "trainer.batch_bytes"),
    *("optimizer.name", "optimizer.freeze"),
)


def default_run_dir(stage: str) -> Path:
    if job := launch.slurm_job():
        return OUTPUTS / stage / f"slurm-{job}"  # A requeued job resumes.
    require(
        not launch.is_launched(),
        "Under torchrun or an interactive srun, name a run_dir, so that all ranks use the same folder.",
    )
    return OUTPUTS / stage / new_run_name()


def data_identity(corpora: Mapping[str, Corpus]) -> list[list[Any]]:
    """By content, so that moving the files changes nothing."""
    return [[corpus.train.digest, corpus.weight] for corpus in corpora.values()]


@dataclass(frozen=True)
class Run:
    folder: Path
    is_own: bool = False  # Trained by this process, so the code that it names is the caller's.

    @property
    def is_started(self) -> bool:
        return (self.folder / "run.json").exists()

    @property
    def is_finished(self) -> bool:
        """metrics.json is the last thing that a run writes."""
        return (self.folder / "metrics.json").exists()

    @property
    def record(self) -> dict[str, Any]:
        record = read_json(self.folder / "run.json")
        check_version(record, FORMAT_VERSION, self.folder / "run.json")
        return record

    @property
    def metrics(self) -> dict[str, Any]:
        return read_json(self.folder / "metrics.json")

    def load(self, **options: Any) -> LanguageModel:
        """Takes the options of `blt.load`."""
        return load(self.folder, **{"trust_code": self.is_own, **options})

    def check_can_hold(self, config: RunConfig) -> None:
        """Refuse a finished run, a folder in other use, and a resume that changes the model."""
        require(
            not self.is_finished,
            f"The run in {self.folder} has finished. Name another run_dir for a new one.",
        )
        if self.is_started:
            self.check_same(config)
            return
        ours = ("model", "checkpoints", "patcher", "config.yaml", "metrics.csv")
        for name in ours:
            require(
                not (self.folder / name).exists(),
                f"{self.folder} is not a run folder, and a run would overwrite its {name}. Name another run_dir.",
            )

    def check_same(self, config: RunConfig) -> None:
        changed = self.changes(config, _FIXED_KEYS)
        require(not changed, f"Cannot resume {self.folder} with a changed {changed}.\n{_REMEDY}")

    def check_same_data(self, config: RunConfig, corpora: Mapping[str, Corpus]) -> None:
        if self.record["data"] != data_identity(corpora):
            changed = self.changes(config, ("data",)) or "data: the files' content is not what it was"
            raise BLTError(f"Cannot resume {self.folder} with a changed {changed}.\n{_REMEDY}")

    def changes(self, config: RunConfig, keys: tuple[str, ...]) -> str:
        prefixes = tuple(f"{key}." for key in keys)
        return ", ".join(
            f"{key} (was {old}, now {new})"
            for key, (old, new) in changes(self.record["config"], config).items()
            if f"{key}.".startswith(prefixes)
        )

    def start(self, config: RunConfig, corpora: Mapping[str, Corpus], stage_one_flops: float | None) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "id": self.record["id"] if self.is_started else uuid.uuid4().hex[:12],
            "data": data_identity(corpora),
            "working_dir": str(Path.cwd()),
            "stage_one_flops": stage_one_flops,
            "config": plain(config),
        }
        write_json(self.folder / "run.json", record)
        with atomic_file(self.folder / "config.yaml") as draft:
            draft.write_text(yaml.safe_dump(record["config"], sort_keys=False, allow_unicode=True), "utf-8")

    def finish(self, metrics: dict[str, Any]) -> None:
        write_json(self.folder / "metrics.json", metrics | {"finished_at": time.time()})


_REMEDY = "Restore it, or name another run_dir."


def finished_runs(root: Path) -> list[Run]:
    runs = (Run(file.parent) for file in sorted(root.rglob("metrics.json")))
    return [run for run in runs if run.is_started]


def newest_finished(wanted: Callable[[dict[str, Any]], bool] = lambda _: True) -> Run | None:
    """Under outputs/, among the runs whose record is `wanted`."""
    runs = [run for run in finished_runs(OUTPUTS) if (run.folder / "model").is_dir() and wanted(run.record)]
    return max(runs, key=lambda run: run.metrics["finished_at"], default=None)
