"""Feeds a rank its batches. A batch is a function of its step, so the step is all the state that there is."""

import signal
from collections.abc import Generator, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, Trainer
from torch.utils.data import DataLoader, Dataset

from blt.batch import Batch
from blt.data.build import Corpus
from blt.data.overlap import without_copies
from blt.data.rows import Mixture, StepShape
from blt.distributed.signals import on_stop_signals
from blt.distributed.table_prefetch import TablePrefetcher
from blt.documents import Document
from blt.evaluation.bits_per_byte import this_ranks_batches
from blt.patching.base import Patcher
from blt.training.config import RunConfig
from blt.training.corpora import build_corpora, mixture_of
from blt.training.schedules import Schedule


@dataclass
class Batches(Dataset[Batch]):
    mixture: Mixture
    shape: StepShape
    rank: int
    patcher: Patcher | None  # None leaves patching, if any, to the training device.
    schedule: Schedule | None = None
    scheduled: Mapping[float | None, Patcher] = field(default_factory=dict)  # By the schedule's patch size.

    @torch.no_grad()
    def __getitem__(self, micro_step: int) -> Batch:
        schedule, patcher = self.schedule, self.patcher
        batch = self.mixture.batch(
            self.shape.indices(micro_step, self.rank, schedule.rows_before if schedule else None)
        )
        if schedule:
            sizes, segments = schedule.at(micro_step // self.shape.accumulation), batch.segments
            patcher = self.scheduled.get(sizes.patch_size, patcher)
            if segments.longest > sizes.context:
                batch = replace(
                    batch, segments=segments.split_before(segments.positions % sizes.context == 0)
                )
        return patcher.patch(batch) if patcher else batch


class DataModule(LightningDataModule):
    """A step has `trainer.batch_bytes`, however the Trainer's devices and accumulation divide it."""

    trainer: Trainer

    def __init__(
        self,
        config: RunConfig,
        corpora: Mapping[str, Corpus] | None = None,
        mixture: Mixture | None = None,
        patcher: Patcher | None = None,
        steps: int | None = None,
    ) -> None:
        """With `steps`, one epoch is the whole run. Otherwise it reads as many rows as the data has."""
        super().__init__()
        self.config, self.patcher, self.steps = config, patcher, steps
        self.corpora = corpora or without_copies(build_corpora(config), config.data, config.cache_dir)
        self.mixture = mixture or mixture_of(config, self.corpora)
        self.prefetcher: TablePrefetcher | None = None
        self.scheduled: Mapping[float | None, Patcher] = {}
        self._restored_step = 0
        self._epoch: Generator[Batch, None, None] | None = None

    @property
    def batches(self) -> Batches:
        shape = StepShape(
            self.config.rows_per_step, self.trainer.accumulate_grad_batches, self.trainer.world_size
        )
        return Batches(
            self.mixture, shape, self.trainer.global_rank, self.patcher, self.config.by_step, self.scheduled
        )

    @property
    def steps_per_epoch(self) -> int:
        return self.steps or -(-sum(grid.rows for grid in self.mixture.grids) // self.config.rows_per_step)

    def train_dataloader(self) -> "_Epochs":
        return _Epochs(self)

    def val_dataloader(self) -> list["_Validation"]:
        return [_Validation(self, name) for name in self.corpora]

    def validation_documents(self, source: str, size: int | None) -> Iterator[Document]:
        return self.corpora[source].scored.sample(size, piece=4 * self.config.model.context)

    @property
    def validation_batch_bytes(self) -> int:
        return self.config.rows_per_pass * self.config.model.context

    def start_epoch(self) -> Iterator[Batch]:
        self.teardown()
        first = max(self.trainer.global_step, self._restored_step)
        self._epoch = self._read(range(first, self.steps or first + self.steps_per_epoch))
        return self._epoch

    def _read(self, steps: range) -> Generator[Batch, None, None]:
        batches, workers = self.batches, self.config.trainer.workers
        on_gpu, passes = self.trainer.strategy.root_device.type == "cuda", batches.shape.accumulation
        loader = DataLoader(
            batches,
            batch_size=None,
            sampler=range(steps.start * passes, steps.stop * passes),
            num_workers=2 * on_gpu if workers is None else workers,
            collate_fn=self.prefetcher.find_rows if self.prefetcher else None,
            pin_memory=on_gpu,
            worker_init_fn=_outlive_stop_signals,
            generator=torch.Generator(),
        )
        iterator = iter(loader)
        try:
            yield from self.prefetcher.batches(iterator, passes) if self.prefetcher else iterator
        finally:
            # They ignore the signal with which Python would end them as it exits.
            getattr(iterator, "_shutdown_workers", lambda: None)()

    def state_dict(self) -> dict[str, Any]:
        return {"step": self.trainer.global_step}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._restored_step = state_dict["step"]

    def teardown(self, stage: str | None = None) -> None:
        if self._epoch is not None:
            self._epoch.close()
        self._epoch = None

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()


@dataclass
class _Epochs:
    """Not a DataLoader, since Lightning would give that a sampler, and so share out the rows a second time."""

    data: DataModule

    def __len__(self) -> int:
        return self.data.steps_per_epoch * self.data.trainer.accumulate_grad_batches

    def __iter__(self) -> Iterator[Batch]:
        return self.data.start_epoch()

    def state_dict(self) -> dict[str, Any]:
        """Tells Lightning that an epoch can be resumed. The data module keeps the step."""
        return {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        pass


@dataclass
class _Validation:
    data: DataModule
    source: str

    def __iter__(self) -> Iterator[Batch]:
        data, config = self.data, self.data.config
        documents = data.validation_documents(self.source, config.trainer.valid_bytes)
        return this_ranks_batches(documents, config.model.context, data.validation_batch_bytes)


def _outlive_stop_signals(_: int) -> None:
    """The trainer needs one more batch before it can save and stop."""
    on_stop_signals(signal.SIG_IGN)
