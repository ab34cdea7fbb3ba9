"""What `trainer.micro_batch_bytes=auto` and `trainer.compile=auto` come to. Neither changes the rows of a step."""

from collections.abc import Callable

from blt.models.construction import is_built_in
from blt.nn.costs import UnknownCost
from blt.objective import BUILT_IN_OBJECTIVES
from blt.training.config import UNPLANNED_MICRO_BATCH
from blt.training.planning.job import Device, Job
from blt.training.planning.memory import USABLE_MEMORY, rows_that_fit

# A pass of this size fills an H100. The plan leaves out what a larger one would add, such as an entropy model's pass.
_LARGEST_MICRO_BATCH = 2**17
# Compiling takes about two minutes, and spares a third of the time. So it begins to pay at six.
_SECONDS_WORTH_COMPILING = 15 * 60
_SECONDS_TO_LAUNCH_A_PASS = 0.027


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
    # A user's objective may hold a teacher, whose memory is unknown.
    is_known = not config.objective or config.objective.target in BUILT_IN_OBJECTIVES
    most = _LARGEST_MICRO_BATCH if is_known else UNPLANNED_MICRO_BATCH
    try:
        rows = rows_that_fit(job, 1.0, device.memory_gb * 1e9 * USABLE_MEMORY, max(most // context, 1))
    except UnknownCost:
        return UNPLANNED_MICRO_BATCH
    return max(rows, 1) * context


def _repays_compiling(job: Job, device: Device, steps: Callable[[], int]) -> bool:
    config = job.config
    # The compiler picks kernels by timing them, so not always the same. A user's code may compile again and again.
    if job.on_cpu or config.trainer.deterministic or not is_built_in(config.model):
        return False
    flops = job.rows_per_pass * config.model.context * job.training_flops_per_byte
    seconds = max(flops / device.rate(job.in_bf16, is_eager_gpu=True), _SECONDS_TO_LAUNCH_A_PASS)
    return steps() * job.passes * seconds >= _SECONDS_WORTH_COMPILING
