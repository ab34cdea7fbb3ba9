"""Shows what the model can do so far: samples with a picture of their patches, and task scores."""

import logging
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from blt.distributed import ranks
from blt.distributed.hash_tables import exchanges, table_rows
from blt.distributed.sharding import whole
from blt.evaluation.tasks import PromptForm, TaskChoice, Tasks
from blt.formats.weights import stored_tensors, with_tensors
from blt.inference.language_model import LanguageModel
from blt.inference.sharded import in_lockstep
from blt.io.files import atomic_file
from blt.models.base import Provenance
from blt.models.build import skeleton
from blt.reports.patch_figures import save, text_figure
from blt.reports.patch_views import Scheme, TextView
from blt.training.config import WatchConfig
from blt.training.loggers import log_sample
from blt.training.module import Module

log = logging.getLogger(__name__)


class _Watcher(Callback, ABC):
    def __init__(self, config: WatchConfig, every: int) -> None:
        self.config, self.every = config, every
        self.lm: LanguageModel | None = None

    def on_train_batch_end(self, trainer: Trainer, module: Module, *_: Any) -> None:  # type: ignore[override]
        if module.has_stepped and (trainer.global_step % self.every == 0 or trainer.should_stop):
            module.metrics.read()  # A run that has diverged says so first.
            # A model of its own, since the one in training may be sharded or compiled, and has dropout on.
            lm = self.lm = self.lm or LanguageModel(
                skeleton(module.model.config, vars(module.model)["build_seed"] or 0), module.lm.patcher
            )
            tables = table_rows(module.model)  # These stay where they are.
            tensors = {
                name: value if name in tables else whole(value)
                for name, value in module.trained_tensors().items()
            }
            for name, like in stored_tensors(lm.model).items():
                if "hash_tables" not in lm.model.parts_of(name):  # A frozen matrix may be kept in bf16.
                    tensors[name] = tensors[name].to(like.dtype)
            with_tensors(lm.model, tensors).to(module.device).eval()
            for name, exchange in exchanges(module.model).items():
                exchange.serve_too(lm.model.get_submodule(name))
            self.watch(lm, trainer, module)
            with_tensors(
                lm.model,
                {
                    name: torch.empty(each.shape, dtype=each.dtype, device="meta")
                    for name, each in tensors.items()
                },
            )

    @abstractmethod
    def watch(self, lm: LanguageModel, trainer: Trainer, module: Module) -> None: ...


class Samples(_Watcher):
    def __init__(self, config: WatchConfig, every: int, folder: Path) -> None:
        super().__init__(config, every)
        self.folder = folder

    def watch(self, lm: LanguageModel, trainer: Trainer, module: Module) -> None:
        with in_lockstep(lm):
            if ranks.rank() == 0:
                self._sample(lm, trainer, module)

    def _sample(self, lm: LanguageModel, trainer: Trainer, module: Module) -> None:
        config, step = self.config, trainer.global_step
        # One seed for all steps, so that what changes is the model.
        added = lm.generate(list(config.prompts), config.new_bytes, temperature=config.temperature, seed=0)
        for index, (prompt, rest) in enumerate(zip(config.prompts, added, strict=True)):
            text, stem = prompt + rest, self.folder / f"step_{step:08d}_{index}"
            with atomic_file(stem.with_suffix(".txt")) as draft:
                draft.write_bytes(data := text.encode(errors="surrogateescape"))
            picture = stem.with_suffix(".png") if data and module.has_patches else None
            if picture:
                with atomic_file(picture) as draft:
                    save(text_figure(TextView.of(data, Scheme.all_of("patches", lm))), draft, "png")
            for logger in trainer.loggers:
                log_sample(logger, index, text, picture, step)


class TaskScores(_Watcher):
    def __init__(self, config: WatchConfig, every: int, provenance: Provenance) -> None:
        super().__init__(config, every)
        choices = [TaskChoice(name) for name in config.tasks]
        self.tasks = Tasks(choices, False, PromptForm.for_model(provenance, choices))

    def watch(self, lm: LanguageModel, trainer: Trainer, module: Module) -> None:
        for task, metrics in self.tasks.run(lm, None, self.config.limit).items():
            scores = {
                key: value
                for key, value in metrics.items()
                if key not in ("items", "chance") and "_stderr" not in key
            }
            # Not self.log, which would repeat the scores in every row until the next ones.
            trainer.callback_metrics.update(
                {f"task/{task}/{key}": torch.tensor(value) for key, value in scores.items()}
            )
            for logger in trainer.loggers:
                logger.log_metrics(
                    {f"task/{task}/{key}": value for key, value in scores.items()}, trainer.global_step
                )
