"""Run folders: naming one, starting or resuming it, and finding finished ones."""

import json
import logging
import time
import uuid
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

from blt.config.schema import changes, parse, plain
from blt.data.build import Corpus, Pin
from blt.data.config import DataConfig, listed
from blt.data.rows import Start
from blt.data.store import ByteStore, Copies
from blt.distributed import launch, slurm
from blt.errors import BLTError, require
from blt.formats.checkpoint import checkpoints_in
from blt.formats.paths import hub_commit, last_stage, locate, new_run_name
from blt.inference.language_model import LanguageModel, load
from blt.io.files import OUTPUTS, atomic_file, check_version, digest, read_json, write_record
from blt.models.base import Provenance
from blt.training.config import RunConfig

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
LOCK_FILE = ".lock"
_SCORED = "scored.json"  # For each validation store that holds copies, the positions that are left.
_ORDINARY_OVERLAP = 0.125  # Prose repeats next to nothing, and source code about half of this.
# A run's weights, optimizer state or batches depend on these, so a resume or a continuation must agree on them.
STATE_KEYS = (
    *("seed", "model", "patcher", "trainer.batch_bytes", "schedule"),
    *(
        f"optimizer.{key}"
        for key in ("name", "freeze", "average_steps", "lora_rank", "lora_scale", "lora_parts")
    ),
)
_FIXED_KEYS = (*STATE_KEYS, "stage", "init_from", "continue_from", "recalibrate", "latent_from")
# These follow from the data, whose content is checked, or from how the run began.
_DERIVED = ("model.chat_template", "model.provenance", "model.task_head.names", "model.task_head.unit")
# What says where and how a run was started, and not what it does.
_NOT_SETTINGS = ("overrides", "run_dir", "sweep_dir", "cache_dir", "entropy_model", "continue_from")


def data_identity(corpora: Mapping[str, Corpus]) -> list[list[Any]]:
    """By content, so that moving the files changes nothing."""
    return [[corpus.train.digest, corpus.weight] for corpus in corpora.values()]


def _described(corpora: Mapping[str, Corpus]) -> list[dict[str, Any]]:
    return [
        asdict(each.pin)
        | {
            "valid": each.valid.digest,
            "scored": each.scored.digest,
            "overlap": each.copies and each.copies.share,
        }
        for each in corpora.values()
    ]


def upgraded(record: dict[str, Any]) -> dict[str, Any]:
    """With what earlier releases did not write. The first knew its validation data by name only."""
    unknown = {"version": 1, "revision": None, "valid": None, "overlap": None}
    sources = [
        {"scored": each["valid"]} | each for each in record.get("sources") or [unknown] * len(record["data"])
    ]
    return {"changes": []} | record | {"sources": sources}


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
        return upgraded(record)

    @property
    def metrics(self) -> dict[str, Any]:
        return read_json(self.folder / "metrics.json")

    @property
    def training_digests(self) -> set[str]:
        return {digest for digest, _ in self.record["data"]}

    @property
    def data_start(self) -> Start:
        return Start(**self.record.get("data_start", {}))

    @property
    def scored_copies(self) -> float:
        """The share of its scored text that it was trained on, where that is too much to call the score held out."""
        shares = [each["overlap"] or 0 for each in self.record["sources"] if each["scored"] == each["valid"]]
        return max((share for share in shares if share > _ORDINARY_OVERLAP), default=0.0)

    def copies_in(self, valid: ByteStore) -> Copies | None:
        """As the run found them, if it validates on this store."""
        for each in self.record["sources"]:
            if each["valid"] == valid.digest and each["overlap"] is not None:
                is_whole = each["scored"] == each["valid"]
                return Copies(
                    each["overlap"], None if is_whole else read_json(self.folder / _SCORED)[valid.digest]
                )
        return None

    def provenance(self, own: Provenance) -> Provenance:
        """For its model, which has none of its `own` if an earlier release wrote it."""
        config = self.record["config"]
        if "provenance" in config["model"]:
            return own
        sources = parse(DataConfig, config["data"], "data").named_sources().values()
        return Provenance(
            "pairs" if any(each.has_pairs and not each.is_chat for each in sources) else "text",
            config["optimizer"]["lr_scale"]["latent"] if config["latent_from"] else None,
        )

    def pins(self, data: DataConfig) -> dict[str, Pin]:
        """For each source, what gives the stores that this run has had, if it has begun."""
        sources = data.named_sources()
        if not self.is_started:
            return dict.fromkeys(sources, Pin())
        record = self.record
        pins, recorded = dict.fromkeys(sources, Pin()), parse(DataConfig, record["config"]["data"], "data")
        for name, before, pin in zip(
            sources, recorded.named_sources().values(), record["sources"], strict=False
        ):
            is_same = (sources[name].hub, sources[name].hub_revision) == (before.hub, before.hub_revision)
            pins[name] = Pin(pin["version"], pin["revision"] if is_same else None)
        return pins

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
        ours = ("model", "best", "checkpoints", "patcher", "config.yaml", "metrics.csv")
        for name in ours:
            require(
                not (self.folder / name).exists(),
                f"{self.folder} is not a run folder, and a run would overwrite its {name}. Name another run_dir.",
            )

    def check_same(self, config: RunConfig) -> None:
        # A schedule can be refused once the run has begun, and then must be free to change.
        has_trained = self.is_finished or checkpoints_in(self.folder)
        changed = self.changes(config, tuple(key for key in _FIXED_KEYS if has_trained or key != "schedule"))
        require(not changed, f"Cannot resume {self.folder} with a changed {changed}.\n{_REMEDY}")

    def check_same_data(self, config: RunConfig, corpora: Mapping[str, Corpus]) -> None:
        if self.record["data"] != data_identity(corpora):
            changed = self.changes(config, ("data",)) or "data: the files' content is not what it was"
            raise BLTError(f"Cannot resume {self.folder} with a changed {changed}.\n{_REMEDY}")
        for recorded, corpus in zip(self.record["sources"], corpora.values(), strict=True):
            require(
                recorded["valid"] in (None, corpus.valid.digest),
                f"Cannot resume {self.folder} with changed validation data, since its scores would not compare.\n"
                "Restore it, or go on in another run_dir with continue_from.",
            )

    def changes(self, config: RunConfig, keys: tuple[str, ...]) -> str:
        prefixes = tuple(f"{key}." for key in keys)
        return ", ".join(
            f"{key} (was {old}, now {new})"
            for key, (old, new) in changes(self.record["config"], config).items()
            if f"{key}.".startswith(prefixes) and not key.startswith(_DERIVED)
        )

    def config_from_here(self) -> dict[str, Any]:
        """The recorded config, with data paths that work from the present folder."""
        record = self.record
        config: dict[str, Any] = record["config"]
        data, home = config["data"], Path(record["working_dir"])
        for source in (data, *(data["sources"] or {}).values()):
            for key in ("path", "valid_path"):
                if source.get(key) and home != Path.cwd() and home.exists():
                    paths = [str(home / Path(each).expanduser()) for each in listed(source[key])]
                    source[key] = paths if isinstance(source[key], list) else paths[0]
        return config

    def start(self, config: RunConfig, corpora: Mapping[str, Corpus], stage_one_flops: float | None) -> None:
        record = {
            "format_version": FORMAT_VERSION,
            "id": uuid.uuid4().hex[:12],
            "data": data_identity(corpora),
            "sources": _described(corpora),
        }
        named = filter(None, (config.init_from, config.latent_from))
        if commits := {name: commit for name in named if (commit := hub_commit(locate(name)))}:
            record["hub_commits"] = commits
        if spans := {
            each.valid.digest: each.copies.kept
            for each in corpora.values()
            if each.copies and each.copies.kept
        }:
            write_record(self.folder / _SCORED, spans)
        kept = (
            {key: self.record[key] for key in ("id", "changes") if key in self.record}
            if self.is_started
            else {}
        )
        self._write(record | kept | {"stage_one_flops": stage_one_flops}, config)

    def resume(
        self, config: RunConfig, corpora: Mapping[str, Corpus], step: int, stage_one_flops: float | None
    ) -> None:
        record = self.record
        # The first release wrote neither.
        write_record(
            self.folder / "run.json",
            record | {"stage_one_flops": stage_one_flops, "sources": _described(corpora)},
        )
        self.note_changes(record["config"], config, step)

    def note_changes(self, before: Mapping[str, Any], config: RunConfig, step: int) -> None:
        """Logs and records how `config`, which applies after `step`, differs from the one before."""
        changed = [
            {"step": step, "key": key, "was": old, "now": new}
            for key, (old, new) in changes(before, config).items()
            if key not in _NOT_SETTINGS and not key.startswith(_DERIVED)
        ]
        for each in changed:
            log.info("After step {step}, {key} is {now}; it was {was}.".format_map(each))
        record = self.record
        self._write(record | {"changes": record["changes"] + changed}, config)

    def _write(self, record: dict[str, Any], config: RunConfig) -> None:
        values = plain(config)
        write_record(self.folder / "run.json", record | {"working_dir": str(Path.cwd()), "config": values})
        history = "".join(
            f"# After step {each['step']}: {each['key']} was {json.dumps(each['was'])}\n"
            for each in record.get("changes", [])
        )
        with atomic_file(self.folder / "config.yaml") as draft:
            draft.write_text(history + yaml.safe_dump(values, sort_keys=False, allow_unicode=True), "utf-8")

    def finish(self, metrics: dict[str, Any]) -> None:
        write_record(self.folder / "metrics.json", metrics | {"finished_at": time.time()})


_REMEDY = "Restore it, or name another run_dir."


def own_run(run_dir: str | Path | None, key: str, name: str) -> Run | None:
    """The run in `run_dir`, if it began with this `key` and has saved since: it no longer needs what that names."""
    run = Run(last_stage(Path(run_dir).expanduser())) if run_dir else None
    return run if run and checkpoints_in(run.folder) and run.record["config"].get(key) == name else None


def runs_under(root: Path) -> list[Run]:
    return [Run(file.parent) for file in sorted(root.rglob("run.json"))]


def newest_finished(wanted: Callable[[Run], bool]) -> Run | None:
    """Under outputs/."""
    runs = [
        run
        for run in runs_under(OUTPUTS)
        if run.is_finished and (run.folder / "model").is_dir() and wanted(run)
    ]
    return max(runs, key=lambda run: run.metrics["finished_at"], default=None)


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
