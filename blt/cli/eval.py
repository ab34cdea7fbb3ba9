"""`python eval.py`: bits per byte on named sets, and tasks."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from blt.cli.console import print_table
from blt.cli.eval_sets import DataSets, named_sets
from blt.cli.jobs import run_jobs
from blt.cli.model_keys import ModelKeys
from blt.data.building import StoreBuilder
from blt.data.config import DataConfig
from blt.data.store import ByteStore
from blt.distributed import launch, ranks
from blt.distributed.hardware import Hardware
from blt.distributed.mesh import Mesh
from blt.distributed.sharding import fingerprint
from blt.distributed.spawning import run_on_ranks
from blt.errors import require, require_positive
from blt.evaluation.bits_per_byte import Score, score, warn_of_drift
from blt.evaluation.noise import Noise, Strategy
from blt.evaluation.tasks import TaskChoice, Tasks
from blt.files import OUTPUTS, write_json
from blt.formats.locating import new_run_name
from blt.inference.language_model import LanguageModel
from blt.inference.sharded import load_sharded
from blt.request import Request
from blt.schema import parse
from blt.training.acceleration import keep_freed_memory

log = logging.getLogger(__name__)

_HARDWARE_KEYS = {"devices", "accelerator", "strategy", "replicate_nodes", "shard_tables"}


@dataclass(frozen=True, kw_only=True)
class EvalConfig(ModelKeys):
    data: DataConfig
    split: Literal["auto", "valid"]
    sets: dict[str, str] | None
    max_bytes: int | None
    batch_bytes: int
    tasks: list[str | TaskChoice]
    num_fewshot: int | None
    limit: int | None
    noise: list[Strategy]
    noise_on: Literal["prompt", "completion", "both"]
    seed: int
    run_code: bool
    output: Path | None
    cache_dir: Path
    trainer: dict[str, Any]

    def __post_init__(self) -> None:
        require_positive(self, "max_bytes", "batch_bytes", "limit")
        require(self.tasks or not self.noise, "noise applies to tasks, and none is named")
        require(
            not (self.output and self.output.is_dir()),
            f"output must name a file, and {self.output} is a folder",
        )

    def unused_keys(self) -> dict[str, str]:
        hints = {
            "precision": "use dtype",
            "micro_batch_bytes": "use batch_bytes",
            "batch_bytes": "use batch_bytes",
        }
        ignored = self.trainer.keys() - _HARDWARE_KEYS
        unused = {f"trainer.{key}": hints.get(key, "it is for training") for key in ignored}
        if not self.tasks:
            unused |= dict.fromkeys(("num_fewshot", "limit", "run_code"), "no task is named")
        return unused | ({} if self.noise else {"noise_on": "no noise is named"})

    @property
    def hardware(self) -> Hardware:
        accelerator = "cpu" if self.device == "cpu" else self.trainer.get("accelerator", "auto")
        chosen = {key: value for key, value in self.trainer.items() if key in _HARDWARE_KEYS}
        return parse(Hardware, chosen | {"accelerator": accelerator}, "trainer")


def main(arguments: Sequence[str]) -> None:
    run_jobs("eval", arguments, job)


def job(request: Request, sweep_folder: Path | None) -> None:
    values = request.values
    also = None
    if sweep_folder and values["output"]:
        # Each job has a file of its own, named by its number. The one that was named gets the last job's.
        also = Path(values["output"])
        values["output"] = str(also.with_stem(f"{also.stem}.{sweep_folder.name}"))
    elif sweep_folder:
        values["output"] = str(sweep_folder / "result.json")
    for key in ("tasks", "noise"):
        values[key] = [values[key]] if isinstance(values[key], str) else values[key]
    config = parse(EvalConfig, values)
    request.warn_of_unused(config.unused_keys())
    run_on_ranks(
        partial(evaluate, replace(config, checkpoint=config.model_name()), request.overrides, also),
        config.hardware,
    )


def evaluate(config: EvalConfig, overrides: Sequence[str], also: Path | None) -> None:
    keep_freed_memory()
    device, name = launch.join(config.hardware), config.model_name()
    choices = [
        TaskChoice(each, config.num_fewshot) if isinstance(each, str) else each for each in config.tasks
    ]
    tasks = Tasks(choices, config.run_code) if choices else None
    stores = _stores(config, name)
    lm = _load(config, name, device)

    result: dict[str, Any] = {"checkpoint": name, "step": lm.step, "overrides": list(overrides)}
    if stores:
        result |= _bits_per_byte(lm, stores, config)
    if tasks:
        result["tasks"] = tasks.run(lm, None, config.limit, config.seed)
        noises = [Noise(strategy, config.noise_on, config.seed) for strategy in config.noise]
        result["noised"] = {
            noise.strategy: tasks.run(lm, noise, config.limit, config.seed) for noise in noises
        }
    if ranks.rank() == 0:
        _show(result)
        output = config.output or OUTPUTS / "eval" / f"{new_run_name()}.json"
        for file in filter(None, (output, also)):
            write_json(file.expanduser(), result)
        log.info(f"Written to {output}")


def _load(config: EvalConfig, name: str, device: torch.device) -> LanguageModel:
    if config.hardware.strategy == "fsdp" and (mesh := Mesh.joined(config.hardware, device)):
        return config.with_threshold(load_sharded(name, mesh, config.dtype, config.trust_code))
    place = str(device) if config.device == "auto" or ranks.world_size() > 1 else None
    # A run that is still training may save between one rank's reading and another's.
    while not ranks.agree(fingerprint((lm := config.load(name, place)).model.parameters())):
        pass
    return lm


def _stores(config: EvalConfig, model: str) -> dict[str, ByteStore]:
    builder, data = StoreBuilder(config.cache_dir.expanduser()), config.data
    stores, sets = named_sets(builder, data, config.sets or {}), DataSets(builder, model, config.trust_code)
    if data.path or data.valid_path or data.hub or data.sources:
        return stores | sets.of(data, held_out=config.split == "valid" or bool(data.hub or data.sources))
    return stores if stores or config.tasks else sets.of_the_run(data)


def _bits_per_byte(lm: LanguageModel, stores: dict[str, ByteStore], config: EvalConfig) -> dict[str, Any]:
    scores = {}
    for name, store in stores.items():
        documents = store.sample(config.max_bytes, piece=4 * lm.model.config.context)
        scores[name] = score(lm, documents, config.batch_bytes)
        require(
            math.isfinite(scores[name].nats),
            f"The loss on {name} is not finite: the model is damaged or has diverged.",
        )
        warn_of_drift(name, scores[name], lm.patch_size)
    return sum(scores.values(), Score()).summary() | {
        "sets": {name: each.summary() for name, each in scores.items()}
    }


def _show(result: dict[str, Any]) -> None:
    if sets := result.get("sets"):
        keys = ("bpb", "bpc", "patch_size", "bytes", "documents")
        rows = [(name, *(each[key] for key in keys)) for name, each in sets.items()]
        print_table(("set", "bits per byte", "bits per character", "patch size", "bytes", "documents"), rows)
    if tasks := result.get("tasks"):
        noised = result["noised"]
        rows = [
            (
                name,
                metric,
                values.get("items"),
                values.get("chance"),
                value,
                *(run[name][metric] for run in noised.values()),
            )
            for name, values in tasks.items()
            for metric, value in values.items()
            if metric not in ("items", "chance") and "_stderr" not in metric
        ]
        print_table(("task", "metric", "items", "chance", "clean", *noised), rows)
        if any(name.startswith("cute_") for name in tasks):
            log.info("CUTE's prompts here are our own, so its scores are not comparable with published ones.")
