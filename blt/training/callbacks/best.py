"""Keeps the model with the best validation score, and says when the score turns up again."""

import logging
import math
from typing import Any

from lightning.pytorch import Callback, Trainer

from blt.distributed import ranks
from blt.files import digest, read_json
from blt.formats.folder import describe, named_as_stored
from blt.formats.sharded_writing import write_model_together
from blt.training.data_module import DataModule
from blt.training.module import Module

log = logging.getLogger(__name__)

# In bits per byte. A smaller rise is usually the optimizer's noise.
_RISE = 0.01


class KeepBest(Callback):
    def __init__(self, data: DataModule, is_resumed: bool) -> None:
        trainer = data.config.trainer
        self.folder = folder = data.config.run_dir / "best" if trainer.keep_best else None
        # Scores compare only if they are of the same bytes.
        self.sample = digest([corpus.scored.digest for corpus in data.corpora.values()], trainer.valid_bytes)
        self.best: dict[str, Any] = {"step": 0, "valid_bpb": math.inf}
        self.has_warned = False
        if is_resumed and folder and ranks.on_first(folder.exists):
            kept = ranks.on_first(lambda: read_json(folder / "config.json")["best"])
            self.best = kept if kept["sample"] == self.sample else self.best

    def on_validation_end(self, trainer: Trainer, module: Module) -> None:  # type: ignore[override]
        score, step = float(trainer.callback_metrics["valid_bpb"]), trainer.global_step
        if score < self.best["valid_bpb"]:
            self.best, self.has_warned = {"step": step, "valid_bpb": score, "sample": self.sample}, False
            self._save(module)
        # After a resume, the best may lie at a later step than this one.
        elif (
            score > self.best["valid_bpb"] + _RISE
            and step > self.best["step"]
            and (trainer.should_stop or not self.has_warned)
        ):
            self.has_warned = True
            kept = f", and that model is in {self.folder}" if self.folder else ""
            log.warning(
                f"Warning: valid_bpb has risen to {score:.3f} at step {step}, so the model may be over-fitting. "
                f"The best was {self.best['valid_bpb']:.3f} at step {self.best['step']}{kept}."
            )

    def _save(self, module: Module) -> None:
        if (folder := self.folder) is None:
            return
        lm = module.lm
        description = describe(lm.model, lm.patcher, module.tally.read().patch_size) | {"best": self.best}
        weights = named_as_stored(module.trained_tensors(), lm.patcher)
        write_model_together(folder, description, weights, module.mesh)
