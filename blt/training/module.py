"""The one LightningModule, which trains every model, under our Trainer or a stock one."""

import logging
from collections import defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch
from lightning.pytorch import LightningModule
from lightning_utilities import apply_to_collection
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from blt.batch import Batch
from blt.distributed import fsdp, ranks
from blt.distributed.hash_tables import table_rows
from blt.distributed.sharding import whole
from blt.errors import require
from blt.evaluation.bits_per_byte import Score, score_of, summed_over_ranks
from blt.evaluation.labels import label_metrics
from blt.formats.folder import describe, named_as_stored
from blt.formats.lora_merge import merged
from blt.formats.weights import stored_tensors
from blt.inference.language_model import LanguageModel
from blt.io.files import digest
from blt.models.build import seeded
from blt.models.output import Output, Term
from blt.nn.config import UnknownCost
from blt.nn.kernels.attention import noting_kernels
from blt.objective import Objective, check_frozen
from blt.patching.base import Patcher
from blt.patching.entropy_model import EntropyPass
from blt.training.data_module import DataModule
from blt.training.flops import Budget, TrainingFlops, flops_of
from blt.training.metrics import Metrics, Sums, Totals, added, counts_of, require_finite
from blt.training.optimizer import Optimizer, lr_factor
from blt.training.schedules import StepSizes

log = logging.getLogger(__name__)

_MOST_SCORES = 2**18  # Of a step, for calibration.


class Module(LightningModule):
    def __init__(
        self,
        lm: LanguageModel,
        optimizer: Optimizer,
        objective: Objective,
        seed: int,
        stores_frozen: bool = False,
    ) -> None:
        super().__init__()
        check_frozen(objective)
        self.lm, self.model, self.optimizer, self.seed = lm, lm.model.train(), optimizer, seed
        # Not a submodule, so that a teacher is neither saved nor wrapped for DDP.
        self.objective: Objective
        vars(self)["objective"] = objective.eval()
        flops_per_byte: TrainingFlops | None
        try:
            (flops_per_byte := flops_of(lm.model, objective, stores_frozen))(1.0)
        except UnknownCost as missing:
            log.warning(
                f"This run's FLOPs are unknown, and will not be reported. To count them, define {missing}."
            )
            flops_per_byte = None
        self.metrics = Metrics(flops_per_byte, has_two_stages=len(lm.model.config.patch_targets) > 1)
        self.budget: Budget | None = None  # Where the steps' cost is not known ahead.
        self.scheduled: Mapping[float | None, Patcher] = {}  # By the schedule's patch size.
        self.is_calibrated = False
        self.has_stepped = False  # Whether the latest batch ended a step, and did not merely accumulate.
        self.has_patches = False
        self.mesh = optimizer.mesh
        self.live_entropies: EntropyPass | None = None  # In training's precision, where none are stored.
        # DDP reads this. Sharded tables see to their own gradients.
        self._ddp_params_and_buffers_to_ignore = [f"model.{name}" for name in table_rows(self.model)]
        self._has_run = False
        self._patch_scores: list[Tensor] = []  # Of the step under way.
        self._step_counts: Sums | None = None
        self._validation: defaultdict[int, Score] = defaultdict(Score)

    @property
    def data(self) -> DataModule | None:
        """None if the batches come from a loader of the user's."""
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        return data if isinstance(data, DataModule) else None

    @property
    def writes_row(self) -> bool:
        """Whether the latest batch ended a step after which the loggers get their metrics."""
        every = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return self.has_stepped and (
            self.trainer.should_stop or (every > 0 and self.global_step % every == 0)
        )

    def configure_model(self) -> None:
        """The model arrives built and sharded; Lightning's strategy only wants this method to exist."""

    def configure_optimizers(self) -> Any:
        steps = (
            self.trainer.max_steps if self.trainer.max_steps > 0 else self.trainer.estimated_stepping_batches
        )
        require(
            0 < steps < float("inf"), "The schedule needs a length: give the Trainer max_steps or max_epochs."
        )
        self._steps = int(steps)
        schedule = LambdaLR(self.optimizer, lambda _: self._lr_factor(self.global_step))
        return {"optimizer": self.optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _lr_factor(self, step: int) -> float:
        if self.budget:
            spent = self.budget.spent(step, self.metrics.read().flops)
            return lr_factor(self.optimizer.config, step, self.budget.expected_steps, spent)
        return lr_factor(self.optimizer.config, step, self._steps)

    def _patched(self, batch: Batch, patch_size: float | None = None) -> Batch:
        """The loader has patched it already, unless that takes a model."""
        batch, patcher = batch.to(self.device), self.scheduled.get(patch_size, self.lm.patcher)
        with torch.autocast(self.device.type, enabled=False):
            return patcher.patch(batch) if patcher and not batch.patches else batch

    @property
    def _sizes(self) -> StepSizes:
        """Of the step under way."""
        if self.data:
            return self.data.config.by_step.at(self.global_step)
        return StepSizes(1, self.model.config.context, None)

    def _for_training(self, batch: Batch) -> Batch:
        if self.live_entropies:
            batch = batch.to(self.device)
            batch = batch.with_entropies(self.live_entropies(batch))
        return self._patched(batch, self._sizes.patch_size)

    def on_fit_start(self) -> None:
        self._move_patcher_and_objective()

    def on_validation_start(self) -> None:
        self._move_patcher_and_objective()

    def _move_patcher_and_objective(self) -> None:
        self.objective.to(self.device)
        if self.lm.patcher:
            self.lm.patcher.to(self.device)

    def on_train_batch_start(self, batch: Batch, batch_idx: int) -> None:
        self.has_stepped, self.model.scheduled_patch_size = False, self._sizes.patch_size

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        batch, turn = self._for_training(batch), batch_idx % self.trainer.accumulate_grad_batches
        if self.mesh:
            ends_step = turn == self.trainer.accumulate_grad_batches - 1
            fsdp.plan_reduction(self.model, self.mesh, ends_step)
        with ExitStack() as scope:
            if self.data and self.data.prefetcher:
                scope.enter_context(self.data.prefetcher.following_routes())
            kernels = scope.enter_context(noting_kernels())
            output, terms = self._terms(batch, turn)
        if not self._has_run:
            self._has_run = True
            log.info(
                f"The first pass ran in {str(output.logits.dtype).removeprefix('torch.')}, "
                f"attention back end: {' and '.join(sorted(kernels)) or 'none'}."
            )
        self.metrics.add_pass(batch, output, terms)
        self.has_patches = bool(output.layouts)
        if "patch_scores" in output.states:
            self._patch_scores.append(self._sample_of(output.states["patch_scores"], batch))
        if any(term.count is not None for term in terms.values()) and (turn == 0 or not self.data):
            self._step_counts = self._count_ahead(counts_of(terms, batch))
        # Each term is put on the footing of the targets, and the gradient is divided by their number at the end.
        weighted = [
            term.total * (term.weight * self._targets_per_count(name, term)) for name, term in terms.items()
        ]
        # Lightning averages over passes and ranks.
        shares = self.trainer.accumulate_grad_batches * self.trainer.world_size
        return torch.stack(weighted).sum() * (shares / self._full_step * (not batch.is_filler))

    def _terms(self, batch: Batch, turn: int) -> tuple[Output, Mapping[str, Term]]:
        # Random numbers, as for dropout, follow from the pass's place in the run. So a resume repeats them.
        with seeded(int(digest(self.seed, self.global_step, turn, self.global_rank)[:15], 16), self.device):
            output = self.model.run_with_terms(batch, self.objective.reads_states)
            terms = self.objective(output, batch)
        require(
            terms and all(isinstance(term, Term) and term.total.ndim == 0 for term in terms.values()),
            "Each loss term must be a blt.Term whose total is one number: a sum over the batch.",
        )
        return output, terms

    def _sample_of(self, scores: Tensor, batch: Batch) -> Tensor:
        """By position, so that how a step is divided does not change which are taken."""
        stride, segments = min(self._full_step // _MOST_SCORES + 1, 64), batch.segments
        taken = (segments.positions % stride == stride // 2) & (not batch.is_filler)
        return scores.detach().float().masked_fill(segments.starts, torch.inf)[taken].cpu()

    @torch.no_grad()
    def _count_ahead(self, first: Sums) -> Sums:
        """The counts of the whole step. Under accumulation, they cost a forward pass over its later batches."""
        counts, passes = [first], self.trainer.accumulate_grad_batches
        if self.data and passes > 1:
            buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
            for turn in range(1, passes):
                batch = self._for_training(self.data.batches[self.global_step * passes + turn])
                counts.append(counts_of(self._terms(batch, turn)[1], batch))
            for buffer, value in buffers.items():
                buffer.data.copy_(value)
        return added(counts, over_ranks=True)

    def _targets_per_count(self, name: str, term: Term) -> Tensor | float:
        if term.count is None or self._step_counts is None:
            return 1.0
        count = self._step_counts[f"count/{name}"]
        return torch.where(count > 0, self._step_counts["targets"].clamp(min=1) / count, 0).float()

    @property
    def _full_step(self) -> int:
        return self.data.config.bytes_per_step if self.data else self.model.config.context

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        fsdp.average_unsharded_gradients(self.model)
        sums, lr = self.metrics.sum_step(), self.optimizer.config.lr * self._lr_factor(self.global_step)
        # Only now is the number of real targets known.
        norm = self.optimizer.scale_and_clip((self._full_step / sums["targets"].clamp(min=1)).float())
        self.metrics.add_step(self.global_step + 1, sums, norm, self._sizes)
        if scores := self._patch_scores:
            self._patch_scores, self.is_calibrated = [], True
            self.model.calibrate(torch.cat(ranks.gathered(torch.cat(scores))))
        ranks.take_from_first(self.model.buffers())
        self.has_stepped = True
        metrics = self.metrics.means()
        if not self.has_patches:
            del metrics["patch_size"]
        self.log_exactly(metrics | {"lr": lr})

    def optimizer_step(self, *arguments: Any, **options: Any) -> None:
        steps_done = self.global_step + 1
        super().optimizer_step(*arguments, **options)
        self.optimizer.update_averages(steps_done)

    def on_train_batch_end(self, *_: Any) -> None:
        # A GPU runs ahead of the host until a row of the log is due.
        if self.writes_row or (self.has_stepped and not self.on_gpu):
            totals = self.metrics.read()
            flops = {"train_flops": totals.flops} if self.metrics.flops_per_byte else {}
            self.log_exactly({"train_bytes": totals.positions} | flops)
        if self.writes_row:
            self.metrics.start_window()

    def on_validation_epoch_start(self) -> None:
        self.swap_averages()

    def swap_averages(self) -> None:
        """With `optimizer.average_steps`, it is the averaged weights that are scored and kept."""
        fsdp.reshard(self.model)
        if self.global_step:
            self.optimizer.swap_averages()

    def trained_tensors(self) -> dict[str, Tensor]:
        """What a model folder would hold now."""
        return merged(
            stored_tensors(self.model) | (self.optimizer.averages() if self.global_step else {}), self.model
        )

    def validation_step(self, batch: Batch, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._validation[dataloader_idx] += score_of(self.model, self._patched(batch))

    def on_validation_epoch_end(self) -> None:
        self.swap_averages()
        sums, self._validation = self._validation, defaultdict(Score)
        names = list(self.data.corpora) if self.data else [str(index) for index in sorted(sums)]
        scores = {name: summed_over_ranks(sums[index]) for index, name in enumerate(names)}
        self.log_exactly(self.validation_metrics(scores), on_epoch=True)

    def validation_metrics(self, scores: Mapping[str, Score]) -> dict[str, float]:
        """A mixture's figure weighs the sources as training does."""
        require_finite(sum(each.nats for each in scores.values()), "The validation loss", self.global_step)
        weights = {name: self.data.corpora[name].weight if self.data else 1.0 for name in scores}
        total = sum(weights.values())
        metrics = {
            "valid_bpb": sum(weights[name] * each.bpb for name, each in scores.items()) / total,
            "valid_bpc": sum(weights[name] * each.bpc for name, each in scores.items()) / total,
            "valid_patch_size": sum(scores.values(), Score()).patch_size,
        }
        for name, each in scores.items():
            for key, value in label_metrics(each.confusion).items() if each.confusion else ():
                metrics[f"valid_{key}"] = (metrics.get(f"valid_{key}") or 0) + weights[name] / total * value
                metrics |= {f"valid_{key}/{name}": value} if len(scores) > 1 else {}
        for name, each in scores.items() if len(scores) > 1 else ():
            metrics |= {f"valid_{key}/{name}": getattr(each, key) for key in ("bpb", "bpc", "patch_size")}
        return {key: value for key, value in metrics.items() if value is not None}

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Adds what a model folder holds to a checkpoint of Lightning's, so that `blt.load` opens it."""
        lm, totals = self.lm, self.metrics.read()
        checkpoint["blt_totals"] = asdict(totals)
        if not fsdp.is_sharded(self.model):
            checkpoint["blt_model"] = describe(lm.model, lm.patcher, totals.own_patch_size or lm.patch_size)
            # These share their memory with the state_dict, and so are not written twice.
            checkpoint["blt_tensors"] = named_as_stored(self.trained_tensors(), lm.patcher)
            # Under DDP, Lightning writes what rank 0 holds, so the tables must be gathered for it.
            checkpoint |= apply_to_collection(checkpoint, Tensor, whole)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.metrics.totals = Totals(**checkpoint["blt_totals"])

    def log_exactly(self, metrics: Mapping[str, Tensor | float], on_epoch: bool = False) -> None:
        """`self.log` for values that all ranks agree on. By itself it would round a number to 32 bits."""
        for name, value in metrics.items():
            self.log(
                name,
                # What is synced must lie where the ranks' back end can reach it.
                torch.as_tensor(value, dtype=torch.float64, device=self.device if on_epoch else None),
                prog_bar=name in ("bpb", "valid_bpb", "patch_size") and not self.on_gpu,
                on_step=not on_epoch,
                on_epoch=on_epoch,
                reduce_fx="max",
                sync_dist=on_epoch,
                batch_size=1,
            )
