"""One stage of training on one rank, from its config to a finished run folder."""

import logging
import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, GradientAccumulationScheduler, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.profilers import PyTorchProfiler, SimpleProfiler
from lightning.pytorch.strategies import ModelParallelStrategy
from lightning.pytorch.utilities import rank_zero_only

from blt.config.plugins import note_users_code
from blt.config.schema import plain
from blt.data.build import Corpus
from blt.data.rows import StepShape
from blt.distributed import launch, ranks
from blt.distributed.launch import Mesh
from blt.distributed.sharding import assign
from blt.distributed.signals import STOP_SIGNALS, handlers_restored
from blt.distributed.table_prefetch import TablePrefetcher
from blt.errors import require
from blt.evaluation.tasks import TaskChoice, Tasks
from blt.inference.language_model import LanguageModel
from blt.models.build import new_model, seeded
from blt.objective import Objective
from blt.training.auto_settings import fitted_to_devices
from blt.training.callbacks.checkpointing import PeriodicCheckpoint, StopOnSignal
from blt.training.callbacks.compile_trial import CompileTrial
from blt.training.callbacks.logging import Epochs, LogSchedule, StepBar, Throughput
from blt.training.callbacks.model_folders import FinalModel, KeepBest
from blt.training.callbacks.patches import PatcherUnchanged, RouterWatch, StopAtBudget
from blt.training.checkpoints import Checkpoints, Progress
from blt.training.config import Additions, RunConfig
from blt.training.corpora import (
    as_trained_on,
    build_corpora,
    mixture_of,
    with_copies_known,
    with_labels_known,
    with_stage_one,
)
from blt.training.cpu_tuning import keep_freed_memory, sharing_busy_cores, widest_products
from blt.training.data_module import DataModule
from blt.training.entropy_model import stage_one_flops
from blt.training.flops import budget_of_run, steps_of_run
from blt.training.frozen import with_frozen_outputs
from blt.training.lightning_internals import UntimedDDP, failures_survived, tables_served
from blt.training.loggers import check_installed, open_loggers
from blt.training.model import check_causal, place_model, starting_weights
from blt.training.module import Module
from blt.training.optimizer import Optimizer
from blt.training.patcher import PatchedData, set_up_patching
from blt.training.run_folder import Run
from blt.training.run_lock import run_lock

log = logging.getLogger(__name__)

# Each tells of something that is meant so here.
_EXPECTED_WARNINGS = (
    "GPU available but not used",  # trainer.accelerator=cpu
    "The `srun` command is available",  # Ranks are started without it, or before Lightning.
    "torch.distributed is disabled",  # A checkpoint in a single process.
    "`broadcast_buffers` is deprecated",  # Older versions of torch have nothing else.
    r"`isinstance\(treespec, LeafSpec\)` is deprecated",  # Lightning's own use of torch.
)


def train(config: RunConfig, additions: Additions, is_last: bool) -> None:
    """If the stage's folder holds an unfinished run, resume that."""
    device, run = launch.join(config.trainer), Run(config.run_dir)
    if device.type == "cpu":
        keep_freed_memory()
    ranks.on_first(lambda: run.check_can_hold(config))
    corpora = build_corpora(config)
    config = replace(with_stage_one(config, corpora), model=as_trained_on(config.model, config.data, corpora))
    config = with_labels_known(config, corpora)
    corpora = with_copies_known(config, corpora)
    config = fitted_to_devices(config, corpora, device)
    with ExitStack() as scope:
        if device.type == "cpu":
            scope.enter_context(sharing_busy_cores())
        scope.enter_context(widest_products(device))
        ranks.on_first(lambda: scope.enter_context(run_lock(run, config, corpora)))
        patched = set_up_patching(config, corpora, device) if config.patcher else None
        module, data = _assemble(config, corpora, patched, device)
        scope.enter_context(handlers_restored(*STOP_SIGNALS))
        scope.enter_context(warnings.catch_warnings())
        for message in _EXPECTED_WARNINGS:
            warnings.filterwarnings("ignore", message)
        stop = _fit(module, data, patched, additions, device)
        if (config.sweep_dir or not is_last) and stop.agree():
            stop.exit(module.global_step)


def _assemble(
    config: RunConfig, corpora: Mapping[str, Corpus], patched: PatchedData | None, device: torch.device
) -> tuple[Module, DataModule]:
    model, mixture = (
        new_model(config.model, config.model_seed),
        patched.mixture if patched else mixture_of(config, corpora),
    )
    lm = LanguageModel(model, patched.on_device if patched else None)
    patch_size = config.expected_patch_size
    if not config.model.declares("is_causal"):
        found = check_causal(lm, mixture.first_rows(range(2)), device)
        patch_size = patch_size if config.model.patch_targets else found
    size, charged = (patched.patch_size, patched.charged_flops) if patched else (patch_size, lambda _: 0.0)
    steps = steps_of_run(config, mixture, size, charged)
    budget = budget_of_run(config, mixture, size, charged, steps)
    most_steps = budget.most_steps if budget else steps
    config.schedule.check_ends_within(steps)
    require(
        not (config.schedule.context and any(grid.store.keeps_whole for grid in mixture.grids)),
        "schedule.context would cut pairs, conversations or labelled texts, which must be read whole.",
    )
    if patched:
        patched.store_entropies(config.rows_in(most_steps))
    over = zip(
        mixture.passes(config.rows_in(steps)),
        corpora if len(corpora) > 1 else ["the data"],
        strict=True,
    )
    log.info(
        f"{'About ' * bool(budget)}{steps:,} steps of {'up to ' * bool(config.schedule.batch_bytes)}"
        f"{config.bytes_per_step:,} bytes, into {config.run_dir}: "
        f"{', '.join(f'{count:.3g} epochs of {name}' for count, name in over)}."
    )
    mesh = Mesh.joined(config.trainer, device)
    place_model(model, config, device, mesh)
    with seeded(config.seed):
        objective = config.objective.build(Objective) if config.objective else Objective()
    module = Module(lm, Optimizer(model, config.optimizer, mesh), objective, config.seed, config.store_frozen)
    module.live_entropies = patched.entropy if patched and not patched.for_loader else None
    module.budget, module.scheduled = budget, patched.scheduled(patched.on_device) if patched else {}
    data = DataModule(config, corpora, mixture, patched.for_loader if patched else None, most_steps)
    data.scheduled = patched.scheduled(patched.on_host) if patched and patched.for_loader else {}
    return module, data


def _restore_or_start(data: DataModule, checkpoints: Checkpoints, module: Module) -> Progress:
    config, steps = data.config, data.steps_per_epoch
    if progress := checkpoints.restore_newest():
        require(
            progress.step <= steps,
            f"{config.run_dir} is at step {progress.step}, beyond the {steps} asked for.",
        )
        ranks.on_first(
            lambda: Run(config.run_dir).resume(config, data.corpora, progress.step, stage_one_flops(config))
        )
        require(
            steps > Run(config.run_dir).record.get("continued_at", 0),
            f"{config.continue_from} has made these {steps} steps already. Raise trainer.max_passes or max_flops.",
        )
        log.info(f"Resuming {config.run_dir} after step {progress.step}.")
    else:
        # A run that init_from names may save between one rank's reading and another's.
        while not ranks.agree(
            assign(module.model, starting_weights(config, module.model, module.model.device))
        ):
            pass
    return progress or Progress()


def _fit(
    module: Module, data: DataModule, patched: PatchedData | None, additions: Additions, device: torch.device
) -> StopOnSignal:
    config, settings, steps = data.config, data.config.trainer, data.steps_per_epoch
    dtype = launch.compute_dtype(settings, device)
    checkpoints = Checkpoints(
        config.run_dir / "checkpoints", module.model, module.optimizer, settings.keep_checkpoints
    )
    progress = _restore_or_start(data, checkpoints, module)
    if module.budget:
        steps = module.budget.steps(progress.step, progress.totals.get("flops", 0.0))

    if config.store_frozen:
        data.mixture = with_frozen_outputs(config, module.lm, data.mixture, range(progress.step, steps))

    saving = PeriodicCheckpoint(checkpoints, settings.checkpoint_every, progress)
    stop = StopOnSignal(config.sweep_dir or config.run_dir, saving.save)
    finishing = FinalModel(data, stop, dtype, patched.flops if patched else lambda _: 0.0)
    added = [*(each.build(Callback) for each in config.callbacks.values() if each), *additions.callbacks]
    may_change_batches = bool(added or config.objective) or not config.model.declares("is_static")
    data.prefetcher = TablePrefetcher(module.model, module.mesh, device, checks=may_change_batches)
    has_bar = any(isinstance(each, ProgressBar) for each in added)
    bar = [StepBar(config.stage)] if settings.progress_bar and not has_bar else []
    # What a timing decides would not repeat.
    has_trial = settings.compile is True and device.type == "cpu" and not settings.deterministic
    callbacks = [
        saving,
        *([CompileTrial(module)] if has_trial else []),
        stop,
        StopAtBudget(),
        LogSchedule(config, stop),
        Throughput(dtype),
        Epochs(),
        RouterWatch(config.schedule.steps if config.schedule.patch_size else 0),
        *bar,
    ]
    callbacks += [
        KeepBest(data, is_resumed=progress.step > 0),
        *_watchers(config),
        *added,
        *([PatcherUnchanged(patched)] if added and patched else []),
        finishing,
    ]
    # Lightning sets this only in fit, and loggers act before that.
    rank_zero_only.rank = ranks.rank()  # type: ignore[attr-defined]
    loggers = open_loggers(config, Run(config.run_dir).record["id"], progress.step)
    loggers += [*(each.build(Logger) for each in config.loggers.values() if each), *additions.loggers]  # type: ignore[type-abstract]

    with failures_survived(loggers[1:]), tables_served(added, module.lm):
        trainer = new_trainer(config, steps, device, callbacks, loggers)
        saving.restore(trainer, module)
        for logger in loggers:
            logger.log_hyperparams(plain(config))
        stop.listen(trainer)
        if progress.step < steps and not progress.stopped_early:
            trainer.fit(module, datamodule=data)
        else:
            # Only the end is left, and Lightning would call no hook.
            module.trainer, trainer.datamodule = trainer, data  # type: ignore[attr-defined]
            finishing.on_train_end(trainer, module)
            for logger in loggers:
                logger.finalize("success")
    return stop


def _watchers(config: RunConfig) -> list[Callback]:
    watch, every = config.watch, config.watch_every
    if not (watch.prompts or watch.tasks):
        return []
    from blt.training.callbacks.samples import Samples, TaskScores  # Loads matplotlib.

    samples = [Samples(watch, every, config.run_dir / "samples")] if watch.prompts else []
    return [*samples, *([TaskScores(watch, every, config.model.provenance)] if watch.tasks else [])]


def check_additions(config: RunConfig, callbacks: Sequence[Any], loggers: Sequence[Any]) -> None:
    """Before any stage trains."""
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
        "GradientAccumulationScheduler cannot change the batch: use schedule.batch_bytes.",
    )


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
        may_skip_weights = config.objective is not None or not config.model.declares("is_static")
        # The search for unused weights also keeps DDP from regrouping gradients after a process's first step,
        # which from three ranks on changes the order of their sums, and so the last bits after a resume.
        must_repeat = world > 2 and (device.type == "cpu" or settings.deterministic)
        strategy = UntimedDDP(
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
