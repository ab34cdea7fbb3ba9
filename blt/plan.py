"""`blt plan`: what a run will take in memory, traffic and time, worked out without allocating it."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from blt.data.extent import Extent, extent_of
from blt.data.frozen_store import TYPICAL_SIZE
from blt.nn.config import UnknownCost
from blt.training.auto_settings import micro_batch_bytes, with_defaults, with_planned_precision
from blt.training.config import RunConfig
from blt.training.entropy_model import stage_one_flops
from blt.training.flops import flops_by_steps, steps_within
from blt.training.lora import adapters
from blt.training.memory import USABLE_MEMORY, Device, Job, Network, peak_bytes, state_bytes
from blt.training.traffic import Flow, StepTime, flows, step_time


def plan(
    config: RunConfig,
    entropy_flops: float,
    nodes: int,
    flops_per_second: float | None = None,
    bytes_per_second: float | None = None,
    gpu: Device | None = None,
    network: Network | None = None,
    stage_one: RunConfig | None = None,
) -> dict[str, Any]:
    """`entropy_flops` is per byte, and `flops_per_second` per device. `stage_one` is yet to be trained."""
    job = Job.of(with_planned_precision(config), nodes)
    device = Device.cpu(job.topology.per_node) if job.on_cpu else gpu or Device()
    network = network or Network()
    data = {
        name: extent_of(each, config.cache_dir, config.model.template_for_training)
        for name, each in config.data.named_sources().items()
    }
    stage_one = stage_one and with_planned_precision(stage_one)
    first = _Stage(Job.of(stage_one, nodes), device, network, data).settled() if stage_one else None
    stage = _Stage(job, device, network, data, entropy_flops, first).settled()
    job = stage.job
    if flops_per_second:
        scale = flops_per_second / device.rate(job.in_bf16, job.is_eager_gpu)
        device = replace(
            device,
            flops_per_second=scale * device.flops_per_second,
            fp32_flops_per_second=scale * device.fp32_flops_per_second,
        )
        first = first and replace(first, device=device)
        stage = replace(stage, device=device, stage_one=first)
    rate_from = "your measurement" if flops_per_second or bytes_per_second else _origin_of_rate(job)
    parameters, added = Counter[str](), dict(adapters(job.model))
    for name, weight in job.model.named_parameters():
        parameters["adapters" if name.removesuffix(".weight") in added else job.model.parts_of(name)[0]] += (
            weight.numel()
        )
    return {
        "parameters": {**parameters, "total": parameters.total()},
        "flops_per_byte": _if_known(stage.flops_per_byte),
        "data": stage.data_sizes(),
        "run": {
            "devices": job.topology.ranks,
            "patch_size": job.patch_size,
            "steps": stage.steps,
            "passes_per_step": job.passes,
            "micro_batch_bytes": job.config.trainer.micro_batch_bytes,
            "compile": job.config.trainer.compile,
            "bytes": stage.size,
            "flops": _if_known(stage.flops),
            **({"stage_one_flops": _if_known(first.flops)} if first else {}),
        },
        "memory_gb_per_device": _if_known(stage.memory),
        "sent_gb_per_step": stage.traffic(),
        "disk_gb": stage.disk(),
        "time": _if_known(lambda: stage.time(bytes_per_second) | {"rate_from": rate_from}),
        "verdict": _if_known(stage.verdict),
    }


def _origin_of_rate(job: Job) -> str:
    if job.on_cpu or not job.in_bf16:
        return "a guess: nothing like this has been measured"
    way = "without compiling" if job.is_eager_gpu else "compiled"
    return f"an estimate: the gpu presets scale what blt_base reached on one H200, {way}"


def _if_known(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except UnknownCost as missing:
        return f"unknown: define {missing}"


@dataclass(frozen=True)
class _Stage:
    job: Job
    device: Device
    network: Network
    data: Mapping[str, Extent]
    entropy_flops: float = 0.0
    stage_one: "_Stage | None" = None

    def settled(self) -> Self:
        return replace(self, job=with_defaults(self.job, self.device, lambda: self.steps))

    @cached_property
    def shares(self) -> list[tuple[float, float | None]]:
        """Each source's share of the rows, and its size."""
        weights = [source.weight for source in self.job.config.data.named_sources().values()]
        return [
            (weight / sum(weights), each.size)
            for weight, each in zip(weights, self.data.values(), strict=True)
        ]

    @cached_property
    def steps(self) -> int:
        config, trainer = self.job.config, self.job.config.trainer

        earlier = stage_one_flops(config) or 0.0 if self.entropy_flops else 0.0

        def other_flops(steps: int) -> float:
            first = self.stage_one.flops() if self.stage_one else earlier
            return first + self.entropy_flops * self.entropy_bytes(
                config.rows_in(steps) * config.model.context
            )

        steps = steps_within(
            config, self.job.patch_size, other_flops if trainer.budget_includes_entropy else lambda _: 0
        )
        if trainer.max_passes is None or not (passes := self.passes_over_data(config.bytes_per_step)):
            return steps
        rows = int(trainer.max_passes / passes) * config.rows_per_step
        within = max(bisect_right(range(1, rows + 1), rows, key=config.rows_in), 1)
        return min(within, steps) if trainer.max_flops else within

    @property
    def size(self) -> int:
        return self.job.config.rows_in(self.steps) * self.job.config.model.context

    def passes_over_data(self, read: float) -> float | None:
        """Over the source that repeats most."""
        return max((read * share / size for share, size in self.shares if size), default=None)

    def entropy_bytes(self, read: float) -> float:
        """What a run reads again has its entropies stored already."""
        if self.job.config.entropies == "live":
            return read
        return sum(min(read * share, size or read) for share, size in self.shares)

    @cached_property
    def flows(self) -> list[Flow]:
        return flows(self.job, b"".join(each.text for each in self.data.values()))

    @cached_property
    def step(self) -> StepTime:
        return step_time(self.job, self.flows, self.device, self.network)

    def flops(self) -> float:
        return flops_by_steps(self.job.config, self.job.patch_size)(self.steps)

    def flops_per_byte(self) -> dict[str, float]:
        model, patch_size = self.job.config.model, self.job.patch_size
        forward = model.flops_per_byte(patch_size)
        return {
            "forward": forward,
            "forward_with_entropy_model": forward + self.entropy_flops,
            "training": self.job.training_flops_per_byte,
        } | model.other_flops(patch_size)

    def data_sizes(self) -> dict[str, Any]:
        sizes = [each.size for each in self.data.values() if each.size]
        bases = "; ".join(dict.fromkeys(each.basis for each in self.data.values()))
        if len(sizes) < len(self.data):
            return {"bytes": f"unknown: {bases}"}
        return {"bytes": round(sum(sizes)), "known_from": bases, "passes": self.passes_over_data(self.size)}

    def memory(self) -> dict[str, Any]:
        sizes = {"typical": self.job.patch_size, "at_one_patch_a_byte": 1.0}
        strategies = ("ddp",) if self.job.config.store_frozen else ("ddp", "fsdp")
        jobs = {strategy: self.job.with_trainer(strategy=strategy) for strategy in strategies}
        return {
            strategy: {name: peak_bytes(job, size) / 1e9 for name, size in sizes.items()}
            for strategy, job in jobs.items()
        }

    def traffic(self) -> dict[str, float]:
        total = sum(flow.size for flow in self.flows) / 1e9
        between = sum(flow.size * flow.crossing for flow in self.flows) / 1e9
        parts = {
            f"of_{what}": sum(flow.size for flow in self.flows if flow.what == what) / 1e9
            for what in dict.fromkeys(flow.what for flow in self.flows if flow.size)
        }
        return {"total": total, "within_nodes": total - between, "between_nodes": between} | parts

    def disk(self) -> dict[str, float]:
        config, model = self.job.config, self.job.model
        is_stored = bool(self.entropy_flops) and config.entropies == "stored"
        frozen_bytes = self.entropy_bytes(self.size) * config.store_frozen
        return {
            "byte_store": sum(size or self.size * share for share, size in self.shares) / 1e9,
            "byte_store_for_one_pass": self.size / 1e9,
            "entropy_store": 2 * self.entropy_bytes(self.size) * is_stored / 1e9,
            **({"frozen_store": frozen_bytes * TYPICAL_SIZE / 1e9} if frozen_bytes else {}),
            "each_checkpoint": state_bytes(model, config.optimizer, gradients=False) / 1e9,
            "model_folder": 4 * sum(weight.numel() for weight in model.parameters()) / 1e9,
        }

    def time(self, measured_rate: float | None) -> dict[str, Any]:
        job, config, first = self.job, self.job.config, self.stage_one
        rate = measured_rate or config.bytes_per_step / self.step.seconds
        in_bf16 = job.in_bf16 if config.entropy_precision == "auto" else config.entropy_precision == "bf16"
        # A measured rate has the time of live entropies in it.
        patched = 0 if measured_rate and config.entropies == "live" else self.entropy_bytes(self.size)
        entropy_rate = job.topology.ranks * self.device.rate(in_bf16, is_eager_gpu=not job.on_cpu)
        frozen_flops = config.model.frozen_flops_per_byte(job.patch_size) * config.store_frozen
        seconds = {
            "stage_one": first.steps * first.step.seconds if first else 0.0,
            "entropy_pass": patched * self.entropy_flops / entropy_rate,
            "frozen_pass": self.entropy_bytes(self.size) * frozen_flops / entropy_rate,
            "training": self.size / rate,
        }
        hours = {name: value / 3600 for name, value in seconds.items() if value}
        return {"bytes_per_second": rate, "hours": sum(hours.values()), "hours_of": hours}

    def fits(self, **changes: Any) -> bool:
        # Some batches have far more patches than the mean.
        job, short = self.job.with_trainer(**changes), max(self.job.patch_size / 2, 1.0)
        return peak_bytes(job, short) <= self.device.memory_gb * 1e9 * USABLE_MEMORY

    def verdict(self) -> dict[str, Any]:
        job, first = self.job, self.stage_one
        if first and not first.fits(micro_batch_bytes=1):
            return {"fits": False, "because": "stage 1 does not fit with a single row. " + _remedy(job)}
        verdict = {
            "fits": self.fits() and (not first or first.fits()),
            "speed_is_bound_by": self.step.bound_by,
        }
        if not (verdict["fits"] or self.fits(micro_batch_bytes=1)):
            return verdict | {"because": "not even a single row fits. " + _remedy(job)}
        size = micro_batch_bytes(job, self.device)
        if first and not first.fits(micro_batch_bytes=size):  # A typed value is for both stages.
            size = micro_batch_bytes(first.job, self.device)
        return verdict | {"micro_batch_bytes": size}


def _remedy(job: Job) -> str:
    trainer, topology = job.config.trainer, job.topology
    keys = {
        "trainer=fsdp": trainer.strategy != "fsdp" and topology.ranks > 1 and not job.config.store_frozen,
        "trainer.replicate_nodes=false": topology.replicas > 1 and trainer.strategy == "fsdp",
        "trainer.reduce_gradients=pass": topology.shards > 1 and not topology.reduces_each_pass,
        "trainer.activation_checkpointing=true": not trainer.activation_checkpointing,
    }
    return f"Try {', '.join([*(key for key, helps in keys.items() if helps), 'more devices'])} or a smaller model."
