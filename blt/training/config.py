"""Everything that one stage of training is told."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from blt.config.plugins import PluginField
from blt.config.schema import Texts, flatten, parse, plain
from blt.data.config import DataConfig
from blt.distributed.launch import Hardware
from blt.errors import require, require_at_most, require_positive
from blt.models.base import ModelConfig
from blt.models.build import parse_model
from blt.patching.base import PatcherConfig
from blt.patching.kinds import parse_patcher
from blt.patching.threshold import TOLERANCE
from blt.training.schedules import Schedule, ScheduleConfig, schedule_of

MOST_STEPS = 10**9
UNPLANNED_MICRO_BATCH = 16384  # What `auto` is on a CPU, and wherever the memory of a pass is unknown.
_SMALL_MODELS_RATE, SMALL_WIDTH = 3e-3, 512


def widths_of(model: ModelConfig) -> list[int]:
    widths = (value for key, value in flatten(plain(model)) if key.rpartition(".")[2] == "width")
    return [each for each in widths if isinstance(each, int)]


def width_of(model: ModelConfig) -> int:
    """Of its widest stack."""
    return max(widths_of(model), default=1)


def auto_rate(model: ModelConfig, base_width: object = None) -> float:
    """AdamW's falls as layers widen, unless `base_width` sees to that. This meets the paper's 4e-4 at its largest model."""
    return float(f"{_SMALL_MODELS_RATE * (1 if base_width else min(SMALL_WIDTH / width_of(model), 1)):.2g}")


@dataclass(frozen=True)
class OptimizerConfig:
    lr: float
    name: Literal["adamw", "muon"] = "adamw"
    muon_lr: float = 0.02  # Of the matrices that Muon takes over from AdamW.
    embedding_lr_scale: float = 1.0
    betas: tuple[float, float] = (0.9, 0.95)
    eps: float = 1e-8
    weight_decay: float = 0.1
    embedding_weight_decay: float = 0.0
    clip: float | None = 1.0
    schedule: Literal["cosine", "wsd"] = "cosine"
    warmup_steps: int = 0
    decay_fraction: float = 0.2  # The last part of a wsd schedule.
    final_lr_fraction: float = 0.0
    sparse_hash_updates: bool = False
    average_steps: int | None = None  # The model is a running average over about this many steps.
    freeze: tuple[str, ...] = ()
    lr_scale: dict[str, float | None] = field(
        default_factory=lambda: dict.fromkeys(("hash_tables", "encoder", "latent", "decoder"))
    )
    lora_rank: int | None = None  # Trains adapters of this rank in place of the weights.
    lora_parts: tuple[str, ...] = ()  # If named, only these get adapters, and the other parts train in full.
    lora_scale: float = 1.0  # Of an adapter's output: peft's alpha over the rank.
    task_head_lr: float = 3e-3  # Its weights are new, whatever the others are.
    base_width: int | None = None  # If set, `lr` is for a matrix with this many inputs.

    def __post_init__(self) -> None:
        require_positive(self, "lr", "muon_lr", "embedding_lr_scale", "eps", "clip", "average_steps")
        require_positive(self, "lora_rank", "lora_scale", "task_head_lr", "base_width")
        require_at_most(self, lora_rank=4096)
        require(all(0 <= beta < 1 for beta in self.betas), "betas must be at least 0 and below 1")
        require(min(self.weight_decay, self.embedding_weight_decay) >= 0, "weight decay cannot be negative")
        require(self.warmup_steps >= 0, "warmup_steps cannot be negative")
        require(0 < self.decay_fraction <= 1, "decay_fraction must be above 0 and at most 1")
        require(0 <= self.final_lr_fraction <= 1, "final_lr_fraction must be from 0 to 1")
        require(
            all(scale is None or scale > 0 for scale in self.lr_scale.values()),
            "lr_scale must be positive; to keep a part as it is, use freeze",
        )

    def unused_keys(self) -> dict[str, str]:
        unused = {} if self.name == "muon" else {"muon_lr": "the optimizer is not Muon"}
        unused |= (
            {}
            if self.lora_rank
            else dict.fromkeys(("lora_scale", "lora_parts"), "optimizer.lora_rank is not set")
        )
        return unused | (
            {} if self.schedule == "wsd" else {"decay_fraction": "optimizer.schedule is not wsd"}
        )


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(Hardware):
    max_steps: int
    max_flops: float | None = None  # If set, the steps follow from it.
    max_passes: float | None = None  # Likewise. With both, the run is as long as the shorter.
    budget_includes_entropy: bool = True
    batch_bytes: int
    log_every: int = 10
    valid_every: int = 250
    valid_bytes: int = 32768
    final_valid_bytes: int | None = 4_000_000
    checkpoint_every: int = 250
    keep_checkpoints: int = 2
    keep_best: bool = True
    best_by: Literal["accuracy", "macro_f1", "mcc"] = "accuracy"  # For data with labels.
    progress_bar: bool = True
    frozen_precision: Literal["auto", "fp32", "bf16"] = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(
            self, "max_steps", "max_flops", "max_passes", "batch_bytes", "valid_bytes", "final_valid_bytes"
        )
        require_positive(self, "log_every", "valid_every", "checkpoint_every", "keep_checkpoints")
        require_at_most(self, max_steps=MOST_STEPS, max_passes=10**6, batch_bytes=2**31)
        require((self.max_flops or 0) <= 1e28, f"max_flops can be at most 1e28, not {self.max_flops}")

    def unused_keys(self) -> dict[str, str]:
        of_fsdp = dict.fromkeys(("replicate_nodes", "reduce_gradients"), "trainer.strategy is not fsdp")
        unused = {} if self.strategy == "fsdp" else of_fsdp
        if self.max_flops or self.max_passes:
            unused["max_steps"] = f"{'max_flops' if self.max_flops else 'max_passes'} sets the length"
        return unused | (
            {} if self.max_flops else {"budget_includes_entropy": "trainer.max_flops is not set"}
        )


@dataclass(frozen=True)
class LoggerConfig:
    name: Literal["csv", "wandb", "tensorboard"] = "csv"
    project: str = "blt"
    entity: str | None = None
    group: str | None = None


@dataclass(frozen=True)
class WatchConfig:
    every: int | None = None  # By default, at each validation.
    prompts: Texts = ()
    new_bytes: int = 200
    temperature: float = 0.8
    tasks: Texts = ()
    limit: int | None = 200  # Items per task.

    def __post_init__(self) -> None:
        require_positive(self, "every", "new_bytes", "limit")
        require(0 <= self.temperature < math.inf, "temperature must be 0 or more")

    def unused_keys(self) -> dict[str, str]:
        unused = {} if self.prompts else dict.fromkeys(("new_bytes", "temperature"), "watch.prompts is empty")
        unused |= {} if self.tasks else {"limit": "watch.tasks is empty"}
        return unused | (
            {} if self.prompts or self.tasks else {"every": "there are no watch.prompts or watch.tasks"}
        )


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    stage: Literal["entropy_lm", "blt", "baseline"]
    run_dir: Path
    cache_dir: Path
    seed: int
    data: DataConfig
    model: ModelConfig
    patcher: PatcherConfig | None = None
    optimizer: OptimizerConfig
    trainer: TrainerConfig
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    watch: WatchConfig = field(default_factory=WatchConfig)
    schedule: ScheduleConfig = field(default_factory=ScheduleConfig)
    objective: PluginField | None = None
    callbacks: dict[str, PluginField | None] = field(default_factory=dict)
    loggers: dict[str, PluginField | None] = field(default_factory=dict)
    entropies: Literal["stored", "live"] = "stored"
    entropy_precision: Literal["auto", "fp32", "bf16"] = "fp32"  # auto is that of training.
    calibration_tolerance: float | None = None
    store_frozen: bool = False  # Runs a frozen teacher once over the data, and not at every step.
    entropy_model: str | None = None
    init_from: str | None = None
    continue_from: str | None = None
    recalibrate: bool = False
    latent_from: str | None = None
    trust_code: bool = False
    profiler: Literal["pytorch", "simple"] | None = None
    smoke: bool = False
    inherited_seed: int | None = None  # That the model of init_from was built with.
    sweep_dir: Path | None = None
    overrides: tuple[str, ...] = ()  # As typed; reports name runs by them.

    def __post_init__(self) -> None:
        require(self.seed >= 0, "seed cannot be negative")
        require_at_most(self, seed=2**63 - 1)
        require(
            not (self.store_frozen and self.trainer.strategy == "fsdp"),
            "store_frozen needs the whole teacher on each rank. Use trainer=ddp, or store_frozen=false.",
        )
        require(not (self.init_from and self.latent_from), "give init_from or latent_from, not both")
        require(self.init_from or not self.recalibrate, "recalibrate applies to init_from only")
        require(
            not (self.store_frozen and (self.schedule.context or self.schedule.patch_size)),
            "store_frozen keeps each row once, so it takes no schedule of context or patch size. Set it to false.",
        )

    @classmethod
    def from_plain(cls, data: dict[str, Any]) -> Self:
        model, patcher = parse_model(data["model"]), None
        if model.needs_patches or (model.patch_targets and data["patcher"]):
            patcher = parse_patcher(data["patcher"])
            model = patcher.model_for(model)
        if (optimizer := data["optimizer"]).get("lr") == "auto":
            optimizer = optimizer | {"lr": auto_rate(model, optimizer.get("base_width"))}
        config = parse(cls, data | {"model": model, "patcher": None, "optimizer": optimizer})
        return replace(config, patcher=patcher if model.needs_patches else None)

    @property
    def expected_patch_size(self) -> float:
        """Before any data has been seen. It is 1 for a model that has no patches, or does not say."""
        return (
            self.patcher.expected_patch_size if self.patcher else (*self.model.patch_targets, 1.0)[0] or 1.0
        )

    @property
    def size_tolerance(self) -> float:
        """A patch size that nobody has asked for may be missed by any amount."""
        if self.calibration_tolerance is not None:
            return self.calibration_tolerance
        is_typed = any(each.lstrip("+").startswith("patcher.patch_size=") for each in self.overrides)
        return (
            TOLERANCE
            if is_typed or self.expected_patch_size != PatcherConfig().expected_patch_size
            else math.inf
        )

    def unused_keys(self) -> dict[str, str]:
        """By dotted key, the settings that the others leave without effect, and why."""
        parts: dict[str, Any] = {"data": self.data, "optimizer": self.optimizer, "trainer": self.trainer}
        parts |= {"watch": self.watch}
        parts |= {"patcher": self.patcher} if self.patcher else {}
        unused = {
            f"{name}.{key}": why for name, part in parts.items() for key, why in part.unused_keys().items()
        }
        if not (self.patcher and self.patcher.needs_entropy_model):
            keys = ("entropy_model", "entropies", "entropy_precision", "calibration_tolerance")
            unused |= dict.fromkeys(keys, "nothing here patches by entropy")
        if not (self.optimizer.freeze or self.optimizer.lora_rank):
            unused["trainer.frozen_precision"] = "nothing is frozen"
        if not self.model.task_head:
            unused |= dict.fromkeys(
                ("optimizer.task_head_lr", "trainer.best_by"), "the model has no task head"
            )
        takes_patcher = self.patcher or self.model.patch_targets
        return unused | ({} if takes_patcher else {"patcher": "this model takes no patcher"})

    def freezes_in_bf16(self, computes_in_bf16: bool) -> bool:
        wanted = self.trainer.frozen_precision
        return wanted == "bf16" or (wanted == "auto" and computes_in_bf16 and bool(self.optimizer.lora_rank))

    def with_trainer(self, **changes: Any) -> Self:
        return replace(self, trainer=replace(self.trainer, **changes))

    @property
    def model_seed(self) -> int:
        return self.seed if self.inherited_seed is None else self.inherited_seed

    @property
    def watch_every(self) -> int:
        return self.watch.every or self.trainer.valid_every

    @property
    def rows_per_step(self) -> int:
        return max(self.trainer.batch_bytes // self.model.context, 1)

    @property
    def by_step(self) -> Schedule:
        return schedule_of(self.schedule, self.rows_per_step, self.model.context)

    def rows_in(self, steps: int) -> int:
        """The run's first so many."""
        return self.by_step.rows_before(steps)

    @property
    def rows_per_pass(self) -> int:
        size = self.trainer.micro_batch_bytes
        return max((UNPLANNED_MICRO_BATCH if size == "auto" else size) // self.model.context, 1)

    @property
    def bytes_per_step(self) -> int:
        return self.rows_per_step * self.model.context

    @property
    def trusts_kept_patcher(self) -> bool:
        """Whether the patcher in the run's folder may import code: the command names that code itself."""
        return self.trust_code or getattr(self.patcher, "target", None) is not None

    @property
    def keeps_patcher(self) -> bool:
        return self.init_from is not None and not self.recalibrate


@dataclass(frozen=True)
class Additions:
    """Objects that a Python caller adds to a stage."""

    callbacks: Sequence[Any] = ()
    loggers: Sequence[Any] = ()
