"""What `auto` comes to for a run's precision, micro-batch and compiling. None of them changes a step's rows."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch

from blt.data.build import Corpus
from blt.distributed import launch, ranks
from blt.distributed.launch import Topology
from blt.errors import first_line
from blt.formats.checkpoint import checkpoints_in
from blt.nn.config import UnknownCost
from blt.nn.processor import has_bf16_units
from blt.objective import Objective
from blt.training.config import UNPLANNED_MICRO_BATCH, RunConfig, widths_of
from blt.training.continue_from import origin
from blt.training.corpora import mixture_of
from blt.training.flops import steps_of_run
from blt.training.memory import USABLE_MEMORY, Device, Job, rows_that_fit
from blt.training.run_folder import Run

log = logging.getLogger(__name__)


# A pass of this size fills an H100. The plan leaves out what a larger one would add, such as an entropy model's pass.
_LARGEST_MICRO_BATCH = 2**17
# Compiling takes about two minutes, and spares a third of the time. So it begins to pay at six.
_SECONDS_WORTH_COMPILING = 15 * 60
_SECONDS_TO_LAUNCH_A_PASS = 0.027
_WIDTH_WORTH_BF16 = 256  # Of the narrowest stack. In a narrower one, casts cost what the products save.
_KEYS = ("micro_batch_bytes", "compile")


def with_defaults(job: Job, device: Device, steps: Callable[[], int]) -> Job:
    if job.config.trainer.micro_batch_bytes == "auto":
        size = UNPLANNED_MICRO_BATCH if job.on_cpu else micro_batch_bytes(job, device)
        job = job.with_trainer(micro_batch_bytes=size)
    if job.config.trainer.compile == "auto":
        job = job.with_trainer(compile=_repays_compiling(job, device, steps))
    return job


def micro_batch_bytes(job: Job, device: Device) -> int:
    """It fits even if every byte is a patch, so that no text can make a run fail."""
    config, context = job.config, job.config.model.context
    # The memory that an objective's teacher takes is unknown.
    has_teacher = config.objective and config.objective.build(Objective).state_dict()
    most = UNPLANNED_MICRO_BATCH if has_teacher else _LARGEST_MICRO_BATCH
    try:
        rows = rows_that_fit(job, 1.0, device.memory_gb * 1e9 * USABLE_MEMORY, max(most // context, 1))
    except UnknownCost:
        return UNPLANNED_MICRO_BATCH
    return max(rows, 1) * context


def _repays_compiling(job: Job, device: Device, steps: Callable[[], int]) -> bool:
    config = job.config
    # The compiler picks kernels by timing them, so not always the same. Code that is not static may compile often.
    if job.on_cpu or config.trainer.deterministic or not config.model.declares("is_static"):
        return False
    flops = job.rows_per_pass * config.model.context * job.training_flops_per_byte
    seconds = max(flops / device.rate(job.in_bf16, is_eager_gpu=True), _SECONDS_TO_LAUNCH_A_PASS)
    return steps() * job.passes * seconds >= _SECONDS_WORTH_COMPILING


def fitted_to_devices(config: RunConfig, corpora: Mapping[str, Corpus], device: torch.device) -> RunConfig:
    """All ranks must call this. A resume keeps the run's values, as far as these devices allow."""
    if device.type == "cpu" and config.trainer.precision == "auto" and _takes_bf16(config):
        config = config.with_trainer(precision="bf16")
    open_keys, on_gpu = (
        [key for key in _KEYS if getattr(config.trainer, key) == "auto"],
        device.type == "cuda",
    )
    if not open_keys:
        return config
    chosen = _planned(config, corpora, device) if on_gpu else {"micro_batch_bytes": UNPLANNED_MICRO_BATCH}
    size, compiles = chosen["micro_batch_bytes"], chosen.get("compile", False)
    if kept := ranks.on_first(lambda: _kept(Run(config.run_dir))):
        size, compiles = min(kept["micro_batch_bytes"], size), kept["compile"] and on_gpu
    if compiles and "compile" in open_keys:
        compiles = all(ranks.gathered(compiler_works(device)))
    values = {key: value for key, value in zip(_KEYS, (size, compiles), strict=True) if key in open_keys}
    if on_gpu:
        settings = (f"trainer.{key}={str(value).lower()}" for key, value in values.items())
        log.info(f"{'As before' if kept else 'For this run on this GPU'}: {' '.join(settings)}")
    return config.with_trainer(**values)


def _takes_bf16(config: RunConfig) -> bool:
    """If not, the key stays `auto`, under which a CPU trains in fp32 and may still run a frozen teacher in bf16."""
    if kept := ranks.on_first(lambda: _kept(Run(config.run_dir))):
        return bool(kept["precision"] == "bf16")
    if takes := all(ranks.gathered(_cpu_suits_bf16(config))):
        log.info("This CPU has bf16 units, so the run takes trainer.precision=bf16.")
    return takes


def _cpu_suits_bf16(config: RunConfig) -> bool:
    if config.continue_from:
        first = origin(str(config.continue_from), config.run_dir)
        is_wanted = first.record["config"]["trainer"]["precision"] == "bf16"
    else:
        is_wanted = min(widths_of(config.model), default=0) >= _WIDTH_WORTH_BF16
    return bool(is_wanted) and has_bf16_units(torch.device("cpu"))


def with_planned_precision(config: RunConfig) -> RunConfig:
    """A plan for a CPU is for this one."""
    is_open = config.trainer.accelerator == "cpu" and config.trainer.precision == "auto"
    return config.with_trainer(precision="bf16") if is_open and _cpu_suits_bf16(config) else config


def _planned(config: RunConfig, corpora: Mapping[str, Corpus], device: torch.device) -> dict[str, Any]:
    topology = Topology.of_this_job(config.trainer)
    precision = "bf16" if launch.compute_dtype(config.trainer, device) == torch.bfloat16 else "fp32"
    job = Job.of(config.with_trainer(devices=topology.per_node, precision=precision), topology.nodes)
    # With an H100's rates. A slower GPU gains more from compiling, so no run compiles in vain.
    gpu = Device(memory_gb=min(ranks.gathered(torch.cuda.get_device_properties(device).total_memory)) / 1e9)
    job = with_defaults(job, gpu, lambda: steps_of_run(config, mixture_of(config, corpora), job.patch_size))
    return vars(job.config.trainer)


def _kept(run: Run) -> dict[str, Any] | None:
    return run.record["config"]["trainer"] if checkpoints_in(run.folder) else None


def compiler_works(device: torch.device) -> bool:
    """It needs a C or C++ compiler and Python's headers. A GPU must be new enough, and have Triton."""
    try:
        torch.compile(lambda x: x + 1)(torch.ones(8, device=device))
    except Exception as error:
        log.info(f"torch.compile fails here: {first_line(error)}")
        return False
    return True
