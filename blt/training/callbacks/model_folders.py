"""Writes a run's models: the one with the best validation score, and the final one with metrics.json."""

import logging
import math
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from blt.distributed import ranks
from blt.documents import Document
from blt.evaluation.bits_per_byte import score
from blt.formats.folder import describe, named_as_stored, write_model_together
from blt.io.files import digest, read_json
from blt.nn.config import UnknownCost
from blt.training.callbacks.checkpointing import StopOnSignal
from blt.training.callbacks.logging import passes
from blt.training.card_facts import card_facts
from blt.training.data_module import DataModule
from blt.training.lora import adapters
from blt.training.module import Module
from blt.training.run_folder import Run

log = logging.getLogger(__name__)

# A smaller step back is usually noise: the optimizer's in bits per byte, and the sample's in a score of labels.
_RISE, _FALL = 0.01, 0.03


class KeepBest(Callback):
    def __init__(self, data: DataModule, is_resumed: bool) -> None:
        self.data, trainer = data, data.config.trainer
        self.folder = folder = data.config.run_dir / "best" if trainer.keep_best else None
        # Scores compare only if they are of the same bytes.
        self.sample = digest([corpus.scored.digest for corpus in data.corpora.values()], trainer.valid_bytes)
        has_labels = data.config.model.task_head and any(
            each.train.label_names for each in data.corpora.values()
        )
        self.key, self.sign = (f"valid_{trainer.best_by}", -1) if has_labels else ("valid_bpb", 1)
        self.best: dict[str, Any] = {"step": 0, self.key: self.sign * math.inf}
        self.has_warned = False
        if is_resumed and folder and ranks.on_first(folder.exists):
            kept = ranks.on_first(lambda: read_json(folder / "config.json")["best"])
            self.best = kept if kept["sample"] == self.sample and self.key in kept else self.best

    def on_validation_end(self, trainer: Trainer, module: Module) -> None:  # type: ignore[override]
        score, step = float(trainer.callback_metrics[self.key]), trainer.global_step
        worse_by = self.sign * (score - self.best[self.key])
        # Accuracies often tie, and the later model is then the surer one.
        if worse_by < 0 or (worse_by == 0 > self.sign):
            self.best, self.has_warned = {"step": step, self.key: score, "sample": self.sample}, False
            self._save(module)
        # After a resume, the best may lie at a later step than this one.
        elif (
            worse_by > (_RISE if self.sign > 0 else _FALL)
            and step > self.best["step"]
            and (trainer.should_stop or not self.has_warned)
        ):
            self.has_warned = True
            kept = f", and that model is in {self.folder}" if self.folder else ""
            log.warning(
                f"Warning: {self.key} has {'risen' if self.sign > 0 else 'fallen'} to {score:.3f} at step {step}, "
                "so the model may be over-fitting. "
                f"The best was {self.best[self.key]:.3f} at step {self.best['step']}{kept}."
            )

    def _save(self, module: Module) -> None:
        if (folder := self.folder) is None:
            return
        lm = module.lm
        description = describe(lm.model, lm.patcher, module.metrics.read().own_patch_size) | {
            "best": self.best
        }
        weights = named_as_stored(module.trained_tensors(), lm.patcher)
        config, metrics = (
            self.data.config,
            dict[str, Any](module.trainer.callback_metrics)
            | {"train_bytes": module.metrics.totals.positions},
        )
        facts = ranks.on_first(
            lambda: card_facts(config, self.data.corpora, metrics, config.trainer.valid_bytes)
        )
        write_model_together(folder, description, weights, module.mesh, facts)


class FinalModel(Callback):
    """Within `fit`, because Lightning afterwards moves the model off its device."""

    def __init__(
        self, data: DataModule, stop: StopOnSignal, dtype: torch.dtype, patching_flops: Callable[[int], float]
    ) -> None:
        self.data, self.stop, self.dtype, self.patching_flops = data, stop, dtype, patching_flops

    def on_train_end(self, trainer: Trainer, module: Module) -> None:  # type: ignore[override]
        run, step, totals, lm = (
            Run(self.data.config.run_dir),
            trainer.global_step,
            module.metrics.read(),
            module.lm,
        )
        validation = self._validate(module)
        for logger in trainer.loggers:  # Lightning allows no self.log this late.
            logger.log_metrics({f"final_{key}": value for key, value in validation.items()}, step)
        patch_size = totals.patch_size
        metrics = {
            **validation,
            **({"patch_size": patch_size} if patch_size else {}),
            **({"inner_patch_size": totals.sizes[1]} if totals.inner_patches else {}),
            "steps": step,
            "train_bytes": int(totals.positions),
            **self._flops(module),
            "parameters": sum(weight.numel() for weight in lm.model.parameters())
            - sum(layer.weight.numel() for _, layer in adapters(lm.model)),
            "train_seconds": totals.seconds,
            **passes(self.data, step),
            **self._overlaps(),
        }
        folder, weights = run.folder / "model", named_as_stored(module.trained_tensors(), lm.patcher)
        config = self.data.config
        facts = ranks.on_first(
            lambda: card_facts(config, self.data.corpora, metrics, config.trainer.final_valid_bytes)
        )
        write_model_together(
            folder, describe(lm.model, lm.patcher, totals.own_patch_size), weights, module.mesh, facts
        )
        self._exit_if_asked(step)
        ranks.on_first(lambda: run.finish(metrics))
        result = "{valid_bpb:.3f} bits per byte"
        if "valid_accuracy" in validation:
            result = "Accuracy {valid_accuracy:.3f}, macro F1 {valid_macro_f1:.3f} and MCC {valid_mcc:.3f}"
        log.info(f"{result.format_map(validation)} on held-out data. The model is in {run.folder}")

    def _validate(self, module: Module) -> dict[str, float]:
        data = self.data

        def documents(source: str) -> Iterator[Document]:
            sample = data.validation_documents(source, data.config.trainer.final_valid_bytes)
            return takewhile(lambda _: not self.stop.agree(), sample)

        module.swap_averages()
        with torch.autocast(module.model.device.type, self.dtype, enabled=self.dtype != torch.float32):
            scores = {
                name: score(module.lm, documents(name), data.validation_batch_bytes) for name in data.corpora
            }
        module.swap_averages()
        self._exit_if_asked(module.global_step)
        return module.validation_metrics(scores)

    def _overlaps(self) -> dict[str, float | None]:
        """A mixture's figure weighs the sources as `valid_bpb` does."""
        corpora = self.data.corpora
        weighted = [each.weight * each.copies.share for each in corpora.values() if each.copies]
        overall = sum(weighted) / sum(each.weight for each in corpora.values()) if weighted else None
        by_source = {
            f"valid_overlap/{name}": each.copies.share if each.copies else None
            for name, each in corpora.items()
            if len(corpora) > 1
        }
        return {"valid_overlap": overall, **by_source}

    def _flops(self, module: Module) -> dict[str, Any]:
        figures: dict[str, Any] = dict.fromkeys(("train_flops", "total_flops", "flops_per_byte"))
        try:
            totals = module.metrics.totals
            figures["flops_per_byte"] = module.model.config.flops_per_byte(
                totals.own_patch_size or 1.0, *totals.sizes[1:]
            )
            if module.metrics.flops_per_byte:
                figures["train_flops"] = module.metrics.totals.flops
                figures["total_flops"] = module.metrics.totals.flops + self.patching_flops(module.global_step)
        except UnknownCost:
            pass  # Written as null.
        return figures

    def _exit_if_asked(self, step: int) -> None:
        if self.stop.agree():
            self.stop.exit(step)
