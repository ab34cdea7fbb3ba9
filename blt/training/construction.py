"""Builds the model for training: its shapes first, then sharded, and only then in memory."""

import logging
from collections.abc import Iterator

import psutil
import torch
from torch import Tensor

from blt.distributed import launch, ranks
from blt.distributed.sharding import allow_unused_weights, shard
from blt.errors import require
from blt.formats.llama import Llama
from blt.formats.opening import open_model
from blt.models.base import Model
from blt.models.construction import initialised, is_built_in, skeleton
from blt.nn.attention import choose_backend
from blt.nn.layers import first_weights
from blt.nn.mixers.attention import Attention
from blt.objective import Objective
from blt.training.acceleration import checkpoint_activations, compile_layers, use_attention
from blt.training.budget import steps_within
from blt.training.config import RunConfig
from blt.training.optimizer import prepare_weights
from blt.training.planning import state_bytes

log = logging.getLogger(__name__)

CPU = torch.device("cpu")


def shard_count(config: RunConfig) -> int:
    if config.trainer.strategy != "fsdp":
        return 1
    return (launch.local_ranks if config.trainer.replicate_nodes else launch.all_ranks)(config.trainer)


def check_fits(config: RunConfig) -> None:
    """Refuse what cannot work on this hardware, before any data is read."""
    device = torch.device(launch.device_type(config.trainer))
    require(
        launch.all_ranks(config.trainer) == 1 or not config.optimizer.sparse_hash_updates,
        "optimizer.sparse_hash_updates works on one device only.",
    )
    model = skeleton(config.model)
    prepare_weights(model, config.optimizer)
    _attention_backends(config, model, device)
    if config.objective:
        config.objective.checked_class(Objective)
    # With long patches, which are cheap, so that only a hopeless budget is refused this early.
    steps_within(config, 2 * config.patcher.expected_patch_size if config.patcher else config.model.context)
    on_gpu = device.type == "cuda"
    memory = (
        torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total
    )
    needed = state_bytes(model, config.optimizer) / shard_count(config)
    require(
        needed < memory,
        f"The model's weights, gradients and optimizer state take {needed / 1e9:,.1f} GB, and the device has "
        f"{memory / 1e9:,.1f} GB of memory.\n"
        "Choose a smaller model, or trainer=fsdp with more devices; `blt plan` compares them.",
    )


def _attention_backends(config: RunConfig, model: Model, device: torch.device) -> list[str]:
    dtype = launch.compute_dtype(config.trainer, device)
    widths = {module.config.head_width for module in model.modules() if isinstance(module, Attention)}
    return sorted({choose_backend(config.trainer.attention, device, dtype, width) for width in widths})


def new_model(config: RunConfig) -> Model:
    """A built-in model is shapes alone. A user's constructor may do anything, so it runs on real weights."""
    return (skeleton if is_built_in(config.model) else initialised)(config.model, config.model_seed)


def place_model(model: Model, config: RunConfig, device: torch.device, dtype: torch.dtype) -> None:
    """Shard it and give it memory. `starting_weights` then has the values that it lacks."""
    hardware, is_empty = config.trainer, is_built_in(config.model)
    prepare_weights(model, config.optimizer)
    use_attention(model, hardware.attention)
    if hardware.compile:
        compile_layers(model)
    if hardware.activation_checkpointing:
        checkpoint_activations(model)
    if hardware.strategy == "fsdp" and ranks.world_size() > 1:
        shard(model, model.shard_units(), device, dtype, replicas=ranks.world_size() // shard_count(config))
        if not is_empty:
            allow_unused_weights(model)
    log.info(
        f"{config.model._target_ or config.model.kind}: {sum(weight.numel() for weight in model.parameters()):,} "
        f"parameters on {ranks.world_size()} × {device.type} in {str(dtype).removeprefix('torch.')}, "
        f"attention back end: {' and '.join(_attention_backends(config, model, device)) or 'none'}."
    )
    model.to_empty(device=device) if is_empty else model.to(device)


def starting_weights(config: RunConfig, model: Model, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    if config.init_from:
        yield from open_model(config.init_from, config.trust_code).weights.items(device, torch.float32)
        return
    if is_built_in(config.model):
        yield from ((name, value.to(device)) for name, value in first_weights(model, config.seed))
    if config.latent_from:
        yield from Llama.open(config.latent_from).latent_weights(device)
