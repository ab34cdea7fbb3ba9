"""Everything that one stage of training is told."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from blt.data.config import DataConfig
from blt.errors import require, require_positive
from blt.models.base import ModelConfig
from blt.models.kinds import MODEL_KINDS
from blt.nn.attention import Backend
from blt.patching.base import PatcherConfig
from blt.patching.calibration import TOLERANCE
from blt.patching.kinds import PATCHER_KINDS
from blt.schema import parse, parse_kind

Part = Literal["hash_tables", "encoder", "latent", "decoder"]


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
    freeze: tuple[Part, ...] = ()
    lr_scale: dict[Part, float | None] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_positive(self, "lr", "muon_lr", "embedding_lr_scale", "eps", "clip")
        require(all(0 <= beta < 1 for beta in self.betas), "betas must be at least 0 and below 1")
        require(min(self.weight_decay, self.embedding_weight_decay) >= 0, "weight decay cannot be negative")
        require(self.warmup_steps >= 0, "warmup_steps cannot be negative")
        require(0 < self.decay_fraction <= 1, "decay_fraction must be above 0 and at most 1")
        require(0 <= self.final_lr_fraction <= 1, "final_lr_fraction must be from 0 to 1")
        require(
            all(scale is None or scale > 0 for scale in self.lr_scale.values()),
            "lr_scale must be positive; to keep a part as it is, use freeze",
        )


@dataclass(frozen=True)
class Hardware:
    strategy: Literal["ddp", "fsdp"] = "ddp"  # With one device, neither does anything.
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    devices: int | Literal["auto"] = 1  # On each node.
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    micro_batch_bytes: int = 16384  # The most that one device takes in one pass.
    replicate_nodes: bool = False
    attention: Backend = "auto"
    compile: bool = False
    activation_checkpointing: bool = False
    deterministic: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        require(self.devices == "auto" or self.devices > 0, f"devices must be positive, not {self.devices}")
        require_positive(self, "micro_batch_bytes")
        require((self.workers or 0) >= 0, "workers cannot be negative")


@dataclass(frozen=True, kw_only=True)
class TrainerConfig(Hardware):
    max_steps: int
    max_flops: float | None = None  # If set, the steps follow from it.
    budget_includes_entropy: bool = True
    batch_bytes: int
    log_every: int = 10
    valid_every: int = 250
    valid_bytes: int = 32768
    final_valid_bytes: int | None = 4_000_000
    checkpoint_every: int = 250
    keep_checkpoints: int = 2
    progress_bar: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_steps", "max_flops", "batch_bytes", "valid_bytes", "final_valid_bytes")
        require_positive(self, "log_every", "valid_every", "checkpoint_every", "keep_checkpoints")


@dataclass(frozen=True)
class LoggerConfig:
    name: Literal["csv", "wandb"] = "csv"
    project: str = "blt"
    entity: str | None = None
    group: str | None = None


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
    entropies: Literal["stored", "live"] = "stored"
    calibration_tolerance: float = TOLERANCE
    entropy_model: str | None = None
    init_from: str | None = None
    recalibrate: bool = False
    latent_from: str | None = None
    trust_code: bool = False
    profiler: Literal["pytorch", "simple"] | None = None
    smoke: bool = False
    sweep_dir: Path | None = None
    overrides: tuple[str, ...] = ()  # As typed; reports name runs by them.

    def __post_init__(self) -> None:
        require(self.seed >= 0, "seed cannot be negative")
        require(not (self.init_from and self.latent_from), "give init_from or latent_from, not both")
        require(self.model.kind == "blt" or not self.latent_from, "latent_from needs a BLT")
        require(self.init_from or not self.recalibrate, "recalibrate applies to init_from only")

    @classmethod
    def from_plain(cls, data: dict[str, Any]) -> Self:
        model = parse_kind(MODEL_KINDS, data["model"], "model")
        patcher = parse_kind(PATCHER_KINDS, data["patcher"], "patcher") if model.needs_patches else None
        return replace(parse(cls, data | {"model": model, "patcher": None}), patcher=patcher)

    @property
    def rows_a_step(self) -> int:
        return max(self.trainer.batch_bytes // self.model.context, 1)

    @property
    def rows_a_pass(self) -> int:
        return max(self.trainer.micro_batch_bytes // self.model.context, 1)

    @property
    def bytes_a_step(self) -> int:
        return self.rows_a_step * self.model.context

    @property
    def keeps_patcher(self) -> bool:
        return self.init_from is not None and not self.recalibrate
