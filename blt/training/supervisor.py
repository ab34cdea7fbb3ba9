"""What happens between steps: logging, validation, checkpoints and stopping."""

import logging
import math
import signal
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import Logger
from tqdm import tqdm

from blt import ranks
from blt.data.building import Corpus
from blt.data.rows import Mixture
from blt.evaluation.bits_per_byte import Score, score
from blt.training.acceleration import matmul_rate
from blt.training.checkpoints import Checkpoints
from blt.training.config import RunConfig
from blt.training.launch import stop_signals_noted
from blt.training.module import StepResult, Training
from blt.training.optimizer import lr_factor
from blt.training.sharding import local, reshard

log = logging.getLogger(__name__)


class Supervisor(Callback):
    def __init__(
        self,
        config: RunConfig,
        training: Training,
        corpora: Mapping[str, Corpus],
        mixture: Mixture,
        checkpoints: Checkpoints,
        loggers: list[Logger],
        dtype: torch.dtype,
    ) -> None:
        self.config, self.training, self.corpora, self.mixture = config, training, corpora, mixture
        self.checkpoints, self.loggers, self.dtype = checkpoints, loggers, dtype
        self.device = training.model.device
        self.peak_rate = matmul_rate(self.device, dtype) * ranks.world_size()
        self.scope = ExitStack()
        self.seen = training.step
        self.shown: dict[str, str] = {}

    def on_train_start(self, *_: Any) -> None:
        # Lightning has installed its own handler by now, which would exit without saving.
        self.scope.enter_context(stop_signals_noted(self.training.signals))
        hidden = ranks.rank() != 0 or not self.config.trainer.progress_bar
        self.bar = self.scope.enter_context(
            tqdm(
                None, self.config.stage, self.training.steps, initial=self.seen, disable=hidden, mininterval=1
            )
        )
        self.clock, self.flops = time.perf_counter(), self.training.totals.flops

    def on_train_batch_end(self, *_: Any) -> None:
        training, every = self.training, self.config.trainer
        if training.step == self.seen:  # Still accumulating.
            return
        self.seen = step = training.step
        self.bar.update()
        last = step == training.steps
        validates = step % every.valid_every == 0 and not last
        saves = step % every.checkpoint_every == 0 or last
        reports = step % every.log_every == 0 or validates or saves
        # A lone GPU runs ahead undisturbed. Several ranks must agree at each step on whether to stop.
        if not (reports or training.signals or ranks.world_size() > 1 or self.device.type == "cpu"):
            return
        training.settle()
        stops = training.results[-1].signal > 0 and not last
        if not (reports or stops):
            return
        metrics = self._training_metrics()
        if validates:
            metrics |= self.validation_metrics(self.validate(every.valid_bytes))
        self.log_metrics(metrics)
        self.shown |= {
            key: f"{metrics[key]:.2f}" for key in ("bpb", "valid_bpb", "patch_size") if key in metrics
        }
        self.bar.set_postfix(self.shown | {"bytes/s": f"{metrics['bytes_per_second']:,.0f}"}, refresh=False)
        if saves or stops:
            self._save()
        if stops:
            self.scope.close()
            folder = self.config.sweep_dir or self.config.run_dir
            log.warning(f"Stopped after step {step}. To resume, add run_dir={folder} to the command.")
            raise SystemExit(128 + (training.signals or [signal.SIGTERM])[0])
        self.clock = time.perf_counter()

    def on_train_end(self, *_: Any) -> None:
        self.scope.close()

    def on_exception(self, *_: Any) -> None:
        self.scope.close()

    def validate(self, size: int | None) -> dict[str, Score]:
        """Each source's score on about `size` bytes of its validation data."""
        piece, lm = 4 * self.config.model.context, self.training.lm
        batch_bytes = self.config.rows_a_pass * self.config.model.context
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            scores = {
                name: score(lm, corpus.valid.sample(size, piece), batch_bytes)
                for name, corpus in self.corpora.items()
            }
        reshard(lm.model)
        self.training.require_finite(sum(each.nats for each in scores.values()), "The validation loss")
        return scores

    def validation_metrics(self, scores: dict[str, Score]) -> dict[str, float]:
        """A mixture's figure weighs the sources as training does."""
        weights = {name: corpus.weight for name, corpus in self.corpora.items()}
        metrics = {
            "valid_bpb": sum(weights[name] * scores[name].bpb for name in scores) / sum(weights.values())
        }
        if patch_size := sum(scores.values(), Score()).patch_size:
            metrics["valid_patch_size"] = patch_size
        if len(scores) > 1:
            metrics |= {f"valid_bpb/{name}": each.bpb for name, each in scores.items()}
        return metrics

    def log_metrics(self, metrics: dict[str, float]) -> None:
        for logger in self.loggers:
            logger.log_metrics(metrics, self.training.step)

    def passes(self) -> dict[str, float]:
        counts = self.mixture.passes(self.training.step * self.training.shape.rows)
        names = [f"passes/{name}" for name in self.corpora] if len(counts) > 1 else ["passes"]
        return dict(zip(names, counts, strict=True))

    def _training_metrics(self) -> dict[str, float]:
        training, totals = self.training, self.training.totals
        steps, sums = len(training.results), StepResult(*map(sum, zip(*training.results, strict=True)))
        training.results.clear()
        seconds, flops = time.perf_counter() - self.clock, totals.flops - self.flops
        totals.seconds, self.flops = totals.seconds + seconds, totals.flops
        optimizer = self.config.optimizer
        metrics = {
            "loss": sums.nats / max(sums.targets, 1),
            "bpb": sums.byte_nats / max(sums.bytes, 1) / math.log(2),
            **({"patch_size": sums.positions / sums.patches} if sums.patches else {}),
            "lr": optimizer.lr * lr_factor(optimizer, training.step - 1, training.steps),
            "grad_norm": sums.grad_norm / steps,
            "train_bytes": totals.positions,
            "train_flops": totals.flops,
            "bytes_per_second": sums.positions / seconds,
            "flops_per_second": flops / seconds,
            "utilisation": flops / seconds / self.peak_rate,
        }
        return metrics | self.passes()

    def _save(self) -> None:
        training = self.training
        with torch.no_grad():
            size = torch.nn.utils.get_total_norm([local(weight) for weight in training.model.parameters()])
        training.require_finite(ranks.summed(size).item(), "A weight")
        self.checkpoints.save(training.step, asdict(training.totals))
