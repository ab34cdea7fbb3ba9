"""Lightning's Trainer, as a phase's config describes it."""

from collections.abc import Sequence
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, GradientAccumulationScheduler, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import PyTorchProfiler, SimpleProfiler
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from torch.nn.parallel import DistributedDataParallel

from blt.data.rows import StepShape
from blt.distributed import launch, ranks
from blt.errors import require
from blt.evaluation.tasks import TaskChoice, Tasks
from blt.models.construction import is_built_in
from blt.plugins import note_users_code
from blt.training.config import RunConfig
from blt.training.logs import check_installed


def check_additions(config: RunConfig, callbacks: Sequence[Any], loggers: Sequence[Any]) -> None:
    """Before any phase trains."""
    check_installed(config)
    if config.watch.tasks:
        Tasks([TaskChoice(name) for name in config.watch.tasks], run_code=False)
    for base, plugins, objects in (
        (Callback, config.callbacks, callbacks),
        (Logger, config.loggers, loggers),
    ):
        classes = [plugin.checked_class(base) for plugin in plugins.values() if plugin]
        for each in objects:
            require(
                isinstance(each, base), f"{each!r:.60} is not an instance of Lightning's {base.__name__}."
            )
            note_users_code(type(each))
        for cls in (*classes, *map(type, objects)) if base is Callback else ():
            _check_callback(cls)


def _check_callback(cls: Any) -> None:
    require(
        not issubclass(cls, GradientAccumulationScheduler),
        "GradientAccumulationScheduler cannot change the batch: trainer.batch_bytes fixes it for the whole run.",
    )


class _UntimedDDP(DDPStrategy):
    def _setup_model(self, model: torch.nn.Module) -> DistributedDataParallel:
        wrapped = super()._setup_model(model)
        # For a log that nothing reads, DDP would time every hundredth pass, and wait for the GPU to do so.
        wrapped._set_ddp_runtime_logging_sample_rate(2**31 - 1)
        return wrapped


def new_trainer(
    config: RunConfig, steps: int, device: torch.device, callbacks: list[Callback], loggers: list[Logger]
) -> Trainer:
    settings, world = config.trainer, ranks.world_size()
    devices = launch.local_ranks(settings)
    accumulation = StepShape.fitting(config.rows_per_step, config.rows_per_pass, world).accumulation
    strategy: Any = "auto"
    if world > 1 and settings.strategy == "fsdp":
        strategy = ModelParallelStrategy(data_parallel_size=world, tensor_parallel_size=1)
    elif world > 1:
        may_skip_weights = config.objective is not None or not is_built_in(config.model)
        # The search for unused weights also keeps DDP from regrouping gradients after a process's first step,
        # which from three ranks on changes the order of their sums, and so the last bits after a resume.
        must_repeat = world > 2 and (device.type == "cpu" or settings.deterministic)
        strategy = _UntimedDDP(
            gradient_as_bucket_view=True,
            broadcast_buffers=False,
            find_unused_parameters=may_skip_weights or must_repeat,
        )
    profilers = {"pytorch": PyTorchProfiler, "simple": SimpleProfiler}
    return Trainer(
        accelerator=device.type,
        devices=devices,
        num_nodes=world // devices,
        strategy=strategy,
        plugins=[TorchElasticEnvironment() if world > 1 else LightningEnvironment()],
        precision="bf16-mixed" if launch.compute_dtype(settings, device) == torch.bfloat16 else "32-true",
        deterministic=settings.deterministic,
        accumulate_grad_batches=accumulation,
        max_steps=steps,
        log_every_n_steps=1,  # The Cadence callback sets it.
        val_check_interval=settings.valid_every * accumulation,
        check_val_every_n_epoch=None,
        num_sanity_val_steps=0,
        callbacks=callbacks,
        logger=loggers,
        profiler=profilers[config.profiler](config.run_dir / "profile", "profile")
        if config.profiler
        else None,
        default_root_dir=config.run_dir,
        # Left on, each would add a callback of Lightning's choice.
        enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
        enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
        enable_model_summary=False,
    )
