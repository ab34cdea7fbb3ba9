"""One stage of training, from its config to a finished run folder."""

import logging
import shutil
import tempfile
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.torchelastic import TorchElasticEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.profilers import PyTorchProfiler, SimpleProfiler
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from blt import ranks
from blt.data.building import Corpus
from blt.data.rows import Mixture, StepShape
from blt.errors import BLTError, require
from blt.formats.folder import write_model_folder
from blt.inference.language_model import LanguageModel
from blt.training import launch
from blt.training.acceleration import keep_freed_memory
from blt.training.checkpoints import Checkpoints
from blt.training.config import RunConfig
from blt.training.construction import build_model, first_weights
from blt.training.corpora import build_corpora, mixture_of
from blt.training.loader import Batches
from blt.training.logs import open_loggers
from blt.training.module import Totals, Training
from blt.training.optimizer import Optimizer
from blt.training.patch_setup import Patching, find_entropy_model, set_up_patching
from blt.training.runs import LOCK_FILE, Run
from blt.training.sharding import assign, gather_to_first
from blt.training.supervisor import Supervisor

log = logging.getLogger(__name__)


def train(config: RunConfig) -> None:
    """Run the stage on this rank. If its folder holds an unfinished run, resume that."""
    device, run = launch.join(config.trainer), Run(config.run_dir)
    if device.type == "cpu":
        keep_freed_memory()
    ranks.on_first(lambda: run.check_can_hold(config))
    corpora = build_corpora(config)
    config = replace(config, entropy_model=ranks.on_first(lambda: find_entropy_model(config, corpora)))
    with ExitStack() as scope:
        ranks.on_first(lambda: scope.enter_context(_claimed(run, config, corpora)))
        mixture = mixture_of(config, corpora)
        patching = set_up_patching(config, corpora, mixture, device) if config.patcher else None
        steps = count_steps(config, patching)
        if patching:
            patching.store_entropies(steps * config.rows_a_step)
        _fit(config, corpora, mixture, patching, steps, device)


def prepare(config: RunConfig) -> None:
    """Store the entropies that the stage would read, and leave no run behind."""
    device, corpora = launch.join(config.trainer), build_corpora(config)
    with tempfile.TemporaryDirectory(dir=config.cache_dir) as scratch:
        config = replace(config, run_dir=Path(ranks.on_first(lambda: scratch)))
        config = replace(config, entropy_model=ranks.on_first(lambda: find_entropy_model(config, corpora)))
        patching = set_up_patching(config, corpora, mixture_of(config, corpora), device)
        patching.store_entropies(count_steps(config, patching) * config.rows_a_step)
        ranks.barrier()
    for store in patching.stores:
        log.info(f"Entropies are in {store.folder}")


def count_steps(config: RunConfig, patching: Patching | None) -> int:
    """`max_steps`, or as many as `max_flops` pays for."""
    budget = config.trainer.max_flops
    if budget is None:
        return config.trainer.max_steps
    step_flops = 3 * config.bytes_a_step * config.model.flops_per_byte(patching.size if patching else 1.0)

    def cost(steps: int) -> float:
        charged = patching if config.trainer.budget_includes_entropy else None
        return steps * step_flops + _patching_flops(charged, steps * config.rows_a_step)

    steps = bisect_right(range(1, int(budget / step_flops) + 1), budget, key=cost)
    require(steps, f"trainer.max_flops={budget:.3g} does not pay for one step, which takes {cost(1):.3g}.")
    return steps


def _patching_flops(patching: Patching | None, rows: int) -> float:
    return patching.stage_one_flops() + patching.entropy_flops(rows) if patching else 0.0


@contextmanager
def _claimed(run: Run, config: RunConfig, corpora: Mapping[str, Corpus]) -> Iterator[None]:
    run.folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(run.folder / LOCK_FILE).acquire(blocking=False)
    except Timeout:
        raise BLTError(
            f"Another job is training in {run.folder}. Stop it, or name another run_dir."
        ) from None
    with lock:
        if run.is_started:
            run.check_same_data(config, corpora)
        run.start(config, corpora)
        yield


def _fit(
    config: RunConfig,
    corpora: Mapping[str, Corpus],
    mixture: Mixture,
    patching: Patching | None,
    steps: int,
    device: torch.device,
) -> None:
    run, dtype = Run(config.run_dir), launch.compute_dtype(config.trainer, device)
    model = build_model(config, device, dtype)
    optimizer = Optimizer(model, config.optimizer)
    shape = StepShape(config.rows_a_step, config.rows_a_pass, ranks.world_size())
    training = Training(
        LanguageModel(model, patching.on_device if patching else None), optimizer, shape, steps
    )
    checkpoints = Checkpoints(run.folder, model, optimizer, config.trainer.keep_checkpoints)
    if progress := checkpoints.restore_newest():
        training.step, training.totals = progress["step"], Totals(**progress["totals"])
        require(
            training.step <= steps, f"{run.folder} is at step {training.step}, beyond the {steps} asked for."
        )
        log.info(f"Resuming {run.folder} after step {training.step}.")
    else:
        assign(model, first_weights(config, model, device))
    log.info(f"{steps:,} steps of {config.bytes_a_step:,} bytes, into {run.folder}")

    loggers = open_loggers(config, run.record["id"], training.step) if ranks.rank() == 0 else []
    supervisor = Supervisor(config, training, corpora, mixture, checkpoints, loggers, dtype)
    status = "failed"
    try:
        if training.step == steps:
            _finish(config, supervisor, patching)
        else:
            batches = Batches(mixture, shape, ranks.rank(), patching.for_loader if patching else None)
            workers = config.trainer.workers
            loader = batches.loader(
                range(training.step, steps),
                2 * (device.type == "cuda") if workers is None else workers,
                device,
            )
            # Inside fit, because Lightning then moves the model off its device.
            trainer = _trainer(config, supervisor, lambda: _finish(config, supervisor, patching))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", module="lightning")
                trainer.fit(training, loader)
        status = "success"
    finally:
        for logger in loggers:
            logger.finalize(status)


def _trainer(config: RunConfig, supervisor: Supervisor, finish: Callable[[], None]) -> Trainer:
    hardware, training, world = config.trainer, supervisor.training, ranks.world_size()
    devices = launch.local_ranks(hardware)
    strategy: Any = "auto"
    if world > 1 and hardware.strategy == "fsdp":
        strategy = ModelParallelStrategy(data_parallel_size=world, tensor_parallel_size=1)
    elif world > 1:
        strategy = DDPStrategy(gradient_as_bucket_view=True, broadcast_buffers=False)
    profilers = {"pytorch": PyTorchProfiler, "simple": SimpleProfiler}
    return Trainer(
        accelerator=supervisor.device.type,
        devices=devices,
        num_nodes=world // devices,
        strategy=strategy,
        plugins=[TorchElasticEnvironment() if world > 1 else LightningEnvironment()],
        precision="bf16-mixed" if supervisor.dtype == torch.bfloat16 else "32-true",
        deterministic=hardware.deterministic,
        accumulate_grad_batches=training.shape.accumulation,
        max_epochs=1,
        use_distributed_sampler=False,
        callbacks=[supervisor, LambdaCallback(on_train_end=lambda *_: finish())],
        profiler=profilers[config.profiler](config.run_dir / "profile", "profile")
        if config.profiler
        else None,
        default_root_dir=config.run_dir,
        # The supervisor does these by the run's own step count, which survives a resume.
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def _finish(config: RunConfig, supervisor: Supervisor, patching: Patching | None) -> None:
    training, totals, run = supervisor.training, supervisor.training.totals, Run(config.run_dir)
    validation = supervisor.validation_metrics(supervisor.validate(config.trainer.final_valid_bytes))
    supervisor.log_metrics(validation)
    patch_size = totals.positions / totals.patches if totals.patches else None
    weights = gather_to_first(training.model)
    metrics = {
        **validation,
        **({"patch_size": patch_size} if patch_size else {}),
        "steps": training.step,
        "train_bytes": int(totals.positions),
        "train_flops": totals.flops,
        "total_flops": totals.flops + _patching_flops(patching, training.step * config.rows_a_step),
        "flops_per_byte": config.model.flops_per_byte(patch_size or 1.0),
        "parameters": sum(weight.numel() for weight in training.model.parameters()),
        "train_seconds": totals.seconds,
        **supervisor.passes(),
    }

    def write() -> None:
        shutil.rmtree(run.folder / "model", ignore_errors=True)  # Left by a kill just before the end.
        write_model_folder(
            run.folder / "model", config.model, weights, patching.on_host if patching else None, patch_size
        )
        run.finish(metrics)

    ranks.on_first(write)
    log.info(f"{validation['valid_bpb']:.3f} bits per byte on held-out data. The model is in {run.folder}")
