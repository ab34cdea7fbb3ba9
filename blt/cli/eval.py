"""`python eval.py`: bits per byte on named sets, and tasks."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from blt.cli.eval_sets import DataSets, named_sets, shares_trained_on
from blt.cli.eval_tables import show
from blt.cli.jobs import run_jobs
from blt.cli.model_keys import ModelKeys, run_of, with_the_runs_labels
from blt.config import Request
from blt.config.schema import Texts, parse
from blt.data.build import StoreBuilder
from blt.data.config import DataConfig, Paths
from blt.data.store import ByteStore
from blt.data.transforms import Strategy
from blt.distributed import launch, ranks
from blt.distributed.launch import Hardware, Mesh
from blt.distributed.sharding import fingerprint
from blt.distributed.spawn import run_on_ranks
from blt.documents import Document
from blt.errors import require, require_positive
from blt.evaluation.bits_per_byte import Score, score, warn_of_drift
from blt.evaluation.labels import Confusion, check_labels
from blt.evaluation.latent_use import latent_use
from blt.evaluation.noise import Noise
from blt.evaluation.tasks import PromptForm, TaskChoice, Tasks
from blt.formats.load import open_model
from blt.formats.paths import new_run_name
from blt.inference.language_model import LanguageModel
from blt.inference.sharded import load_sharded
from blt.io.files import OUTPUTS, write_json
from blt.models.base import ModelConfig
from blt.training.cpu_tuning import keep_freed_memory, widest_products

log = logging.getLogger(__name__)

_HARDWARE_KEYS = {"devices", "accelerator", "strategy", "replicate_nodes", "shard_tables"}


@dataclass(frozen=True, kw_only=True)
class EvalConfig(ModelKeys):
    data: DataConfig
    split: Literal["auto", "valid"]
    sets: dict[str, Paths] | None
    max_bytes: int | None
    batch_bytes: int
    latent_use: bool
    tasks: list[str | TaskChoice]
    num_fewshot: int | None
    limit: int | None
    noise: list[Strategy]
    noise_on: Literal["prompt", "completion", "both"]
    seed: int
    run_code: bool
    target_delimiter: str | None
    apply_chat_template: bool | None
    output: Path | None
    cache_dir: Path
    trainer: dict[str, Any]

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_bytes", "batch_bytes", "limit")
        require(
            not (self.output and self.output.is_dir()),
            f"output must name a file, and {self.output} is a folder",
        )
        require(
            not (self.apply_chat_template and self.noise),
            "noise would change the chat template too. Give one of the two",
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
            unused |= dict.fromkeys(
                ("num_fewshot", "limit", "run_code", "noise_on", "target_delimiter", "apply_chat_template"),
                "no task is named",
            )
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
    if sweep_folder and values["output"]:
        # Each job has a file of its own, named by its number.
        file = Path(values["output"])
        values["output"] = str(file.with_stem(f"{file.stem}.{sweep_folder.name}"))
    elif sweep_folder:
        values["output"] = str(sweep_folder / "result.json")
    for key in ("tasks", "noise"):
        values[key] = [values[key]] if isinstance(values[key], str) else values[key]
    named = parse(Texts, values["checkpoint"] or (), "checkpoint")
    config = parse(EvalConfig, values | {"checkpoint": None})
    request.warn_of_unused(config.unused_keys())
    names = named or [config.model_name()]
    run_on_ranks(partial(evaluate, config, names, request.overrides), config.hardware)


def evaluate(config: EvalConfig, names: Sequence[str], overrides: Sequence[str]) -> None:
    """The first model decides the data and its sample, so that all are scored on the same bytes."""
    keep_freed_memory()
    device = launch.join(config.hardware)
    choices = [
        TaskChoice(each, config.num_fewshot) if isinstance(each, str) else each for each in config.tasks
    ]
    models = [open_model(name, config.trust_code).with_context(config.context).config for name in names]
    forms = [_prompt_form(config, name, model, choices) for name, model in zip(names, models, strict=True)]
    tasks = {form: Tasks(choices, config.run_code, form) for form in dict.fromkeys(forms) if choices}
    stores = _stores(config, names[0], models[0])
    for name, model in zip(names, models, strict=True):
        require(
            model.template_for_training == models[0].template_for_training
            or not any(store.is_chat for store in stores.values()),
            f"{name} has another chat template than {names[0]}. Score them on conversations one at a time.",
        )
        for label, store in stores.items() if (head := _labels_of(model)) else ():
            check_labels(label, store, head["names"], head["unit"])
    require(
        all(map(_labels_of, models)) or not any(map(_labels_of, models)),
        "Some of these models give labels, and some do not. Score them one at a time.",
    )
    samples = {
        name: Sample(
            partial(store.sample, config.max_bytes, piece=4 * models[0].context),
            store.has_pairs,
            "byte" not in store.label_units and not store.has_pairs,
        )
        for name, store in stores.items()
    }
    for name in (name for name, each in samples.items() if config.noise and not each.takes_noise):
        log.warning(f"Warning: {name} gets no noise, since it has prompts, or a tag for each byte.")
    if run := run_of(names[0]):
        shares = ranks.on_first(lambda: shares_trained_on(run, stores, config.cache_dir.expanduser()))
        samples |= {name: samples[name]._replace(overlap=share) for name, share in shares.items()}
    results = []
    for name, form in zip(names, forms, strict=True):
        results.append({"checkpoint": name, "overrides": list(overrides)})
        with widest_products(device):
            results[-1] |= _scores(_load(config, name, device), samples, tasks.get(form), config)
    if ranks.rank() == 0:
        show(results)
        output = config.output or OUTPUTS / "eval" / f"{new_run_name()}.json"
        write_json(output.expanduser(), results[0] if len(results) == 1 else {"models": results})
        log.info(f"Written to {output}")


def _prompt_form(
    config: EvalConfig, name: str, model: ModelConfig, choices: Sequence[TaskChoice]
) -> PromptForm:
    """As the model was trained, unless the keys say otherwise."""
    provenance = run.provenance(model.provenance) if (run := run_of(name)) else model.provenance
    form = PromptForm.for_model(provenance, choices)
    as_chat = (
        form.as_chat and not config.noise
        if config.apply_chat_template is None
        else config.apply_chat_template
    )
    delimiter = (
        form.delimiter if config.target_delimiter is None else config.target_delimiter.replace("\\n", "\n")
    )
    return PromptForm("" if as_chat else delimiter, as_chat)


class Sample(NamedTuple):
    documents: Callable[[], Iterable[Document]]
    has_prompts: bool
    takes_noise: bool
    overlap: float | None = None  # With the first model's training data, if that has been measured.


def _scores(
    lm: LanguageModel, samples: Mapping[str, Sample], tasks: Tasks | None, config: EvalConfig
) -> dict[str, Any]:
    result: dict[str, Any] = {"step": lm.step}
    noises = [Noise(strategy, config.noise_on, config.seed) for strategy in config.noise]
    if samples:
        scores = {name: _score(lm, name, each.documents(), config) for name, each in samples.items()}
        for name, each in scores.items():
            if not samples[name].has_prompts:  # Training's patch size is of prompts too, and this is not.
                warn_of_drift(name, each, lm.patch_size)
        result |= sum(scores.values(), Score()).summary()
        result["sets"] = {
            name: each.summary() | {"overlap": samples[name].overlap} | _matrix(each.confusion)
            for name, each in scores.items()
        }
    if config.latent_use:
        result["latent_use"] = {
            name: latent_use(lm, each.documents, config.batch_bytes) for name, each in samples.items()
        }
    for noise in noises if samples else ():
        result.setdefault("noised_sets", {})[noise.strategy] = {
            name: _score(lm, name, map(noise.document, each.documents()), config).summary()
            for name, each in samples.items()
            if each.takes_noise
        }
    if tasks:
        result |= {"target_delimiter": tasks.form.delimiter, "apply_chat_template": tasks.form.as_chat}
        result["tasks"] = tasks.run(lm, None, config.limit, config.seed)
        result["noised"] = {
            noise.strategy: tasks.run(lm, noise, config.limit, config.seed) for noise in noises
        }
    return result


def _matrix(confusion: Confusion) -> dict[str, Any]:
    """By the true label, and then by the predicted one."""
    matrix: dict[str, dict[str, int]] = {}
    for (true, predicted), count in sorted(confusion.items()):
        matrix.setdefault(true, {})[predicted] = count
    return {"confusion": matrix} if matrix else {}


def _labels_of(model: ModelConfig) -> Mapping[str, Any]:
    """The names and the unit, if it gives labels."""
    return model.task_head.options if model.task_head and "names" in model.task_head.options else {}


def _score(lm: LanguageModel, name: str, documents: Iterable[Document], config: EvalConfig) -> Score:
    result = score(lm, documents, config.batch_bytes)
    require(
        math.isfinite(result.nats), f"The loss on {name} is not finite: the model is damaged or has diverged."
    )
    return result


def _load(config: EvalConfig, name: str, device: torch.device) -> LanguageModel:
    if config.hardware.strategy == "fsdp" and (mesh := Mesh.joined(config.hardware, device)):
        return config.with_threshold(
            load_sharded(name, mesh, config.dtype, config.trust_code, config.context)
        )
    place = str(device) if config.device == "auto" or ranks.world_size() > 1 else None
    # A run that is still training may save between one rank's reading and another's.
    while not ranks.agree(fingerprint((lm := config.load(name, place)).model.parameters())):
        pass
    return lm


def _stores(config: EvalConfig, name: str, model: ModelConfig) -> dict[str, ByteStore]:
    builder = StoreBuilder(config.cache_dir.expanduser(), chat_template=model.template_for_training)
    head = _labels_of(model)
    data = with_the_runs_labels(config.data, name, head["unit"]) if head else config.data
    builder = replace(builder, context=model.context) if data.label_column else builder
    stores = named_sets(builder, data, config.sets or {})
    sets = DataSets(builder, name, config.trust_code, data.score_copies)
    if data.path or data.valid_path or data.hub or data.sources:
        own = sets.of(data, held_out=config.split == "valid" or bool(data.hub or data.sources))
        return stores | {
            f"data: {label}" if label in stores else label: store for label, store in own.items()
        }
    return stores if stores or config.tasks else sets.of_the_run()
