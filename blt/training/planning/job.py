"""One phase as it would lie on a cluster, and that cluster's parts."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import psutil
import torch

from blt.data.rows import StepShape
from blt.distributed.mesh import Topology
from blt.errors import require_positive
from blt.models.base import Model
from blt.models.construction import skeleton
from blt.training.config import RunConfig
from blt.training.flops import flops_of
from blt.training.optimizer import prepare_weights

# In bf16, from blt_base on an H200 (docs/performance.md): the speed without compiling over that with it.
_EAGER_SPEED = 533 / 799


@dataclass(frozen=True)
class Device:
    """Its rates are those that compiled training reaches, not peaks. The defaults are an H100's."""

    memory_gb: float = 80
    flops_per_second: float = 2.8e14
    fp32_flops_per_second: float = 2.7e13
    link_bytes_per_second: float = 3.6e11  # What it can send to the other devices of its node.

    def __post_init__(self) -> None:
        require_positive(self, *(field.name for field in fields(self)))

    @classmethod
    def cpu(cls, ranks_per_node: int) -> Self:
        return cls(psutil.virtual_memory().total / 1e9 / ranks_per_node, 6e10, 6e10, 1e9)

    def rate(self, in_bf16: bool, is_eager_gpu: bool = False) -> float:
        if not in_bf16:
            return self.fp32_flops_per_second
        return self.flops_per_second * (_EAGER_SPEED if is_eager_gpu else 1)


@dataclass(frozen=True)
class Network:
    node_bytes_per_second: float = 3.2e11  # What one node can send to the others.

    def __post_init__(self) -> None:
        require_positive(self, "node_bytes_per_second")


@dataclass(frozen=True)
class Job:
    config: RunConfig
    model: Model  # Shapes alone.
    nodes: int

    @classmethod
    def of(cls, config: RunConfig, nodes: int) -> Self:
        job = cls(config, skeleton(config.model), nodes)
        prepare_weights(job.model, config.optimizer, config.seed, config.freezes_in_bf16(job.in_bf16))
        return job

    def with_trainer(self, **changes: Any) -> Self:
        return replace(self, config=self.config.with_trainer(**changes))

    @property
    def topology(self) -> Topology:
        trainer = self.config.trainer
        local = trainer.devices if isinstance(trainer.devices, int) else max(torch.cuda.device_count(), 1)
        return Topology(trainer, self.nodes * local, local)

    @property
    def on_cpu(self) -> bool:
        return self.config.trainer.accelerator == "cpu"

    @property
    def is_eager_gpu(self) -> bool:
        return not self.on_cpu and self.config.trainer.compile is not True

    @property
    def in_bf16(self) -> bool:
        precision = self.config.trainer.precision
        return precision == "bf16" or (precision == "auto" and not self.on_cpu)

    @property
    def value_bytes(self) -> int:
        return 2 if self.in_bf16 else 4

    @property
    def patch_size(self) -> float:
        return self.config.expected_patch_size

    @cached_property
    def training_flops_per_byte(self) -> float:
        return flops_of(self.model)(self.patch_size)

    @property
    def passes(self) -> int:
        """Of each rank, in a step."""
        config = self.config
        return StepShape.fitting(config.rows_per_step, config.rows_per_pass, self.topology.ranks).accumulation

    @property
    def rows_per_pass(self) -> int:
        """The most that any pass gets."""
        return -(-self.config.rows_per_step // (self.passes * self.topology.ranks))
