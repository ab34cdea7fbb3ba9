"""Fits a phase to the devices that it has got: settles the trainer's keys that say `auto`."""

import logging
from collections.abc import Mapping
from typing import Any

import torch

from blt.data.building import Corpus
from blt.distributed import launch, ranks
from blt.distributed.mesh import Topology
from blt.errors import first_line
from blt.formats.checkpoint import checkpoints_in
from blt.training.budget import steps_of_run
from blt.training.config import UNPLANNED_MICRO_BATCH, RunConfig
from blt.training.corpora import mixture_of
from blt.training.planning.defaults import with_defaults
from blt.training.planning.job import Device, Job
from blt.training.runs import Run

log = logging.getLogger(__name__)

_KEYS = ("micro_batch_bytes", "compile")


def fitted_to_devices(config: RunConfig, corpora: Mapping[str, Corpus], device: torch.device) -> RunConfig:
    """All ranks must call this. A resume keeps the run's values, as far as these devices allow."""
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
        compiles = all(ranks.gathered(_compiler_works(device)))
    values = {key: value for key, value in zip(_KEYS, (size, compiles), strict=True) if key in open_keys}
    if on_gpu:
        settings = (f"trainer.{key}={str(value).lower()}" for key, value in values.items())
        log.info(f"{'As before' if kept else 'For this run on this GPU'}: {' '.join(settings)}")
    return config.with_trainer(**values)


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


def _compiler_works(device: torch.device) -> bool:
    """It needs Triton, a C compiler, Python's headers and a GPU that is new enough."""
    try:
        torch.compile(lambda x: x + 1)(torch.ones(8, device=device))
    except Exception as error:
        log.info(f"This run would be faster compiled, but torch.compile fails here: {first_line(error)}")
        return False
    return True
