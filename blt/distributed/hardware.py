"""The devices that a job runs on, and how it uses them."""

from dataclasses import dataclass
from typing import Literal

from blt.errors import require, require_at_most
from blt.nn.attention import Backend


@dataclass(frozen=True)
class Hardware:
    strategy: Literal["ddp", "fsdp"] = "ddp"  # With one device, neither does anything.
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    devices: int | Literal["auto"] = 1  # On each node.
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    micro_batch_bytes: int | Literal["auto"] = "auto"  # The most that one device takes in one pass.
    replicate_nodes: bool = False
    shard_tables: bool = True  # By row, over all ranks, under either strategy.
    # Under FSDP. By default, once a step between nodes.
    reduce_gradients: Literal["auto", "pass", "step"] = "auto"
    attention: Backend = "auto"
    compile: bool | Literal["auto"] = "auto"
    activation_checkpointing: bool = False
    deterministic: bool = False
    workers: int | None = None

    def __post_init__(self) -> None:
        for key in ("devices", "micro_batch_bytes"):
            value = getattr(self, key)
            require(value == "auto" or value > 0, f"{key} must be positive, not {value}")
        require((self.workers or 0) >= 0, "workers cannot be negative")
        require_at_most(self, workers=256)
