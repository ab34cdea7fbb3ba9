"""Builds the model for training: its shapes first, then sharded, and only then in memory."""

import logging
from collections.abc import Iterator

import psutil
import torch
from torch import Tensor

from blt.distributed import fsdp, launch, ranks
from blt.distributed.mesh import Mesh, Topology
from blt.distributed.tables import shard_tables, shardable, table_rows
from blt.errors import require
from blt.formats.checkpoint import checkpoints_in
from blt.formats.llama import Llama
from blt.formats.merging import plain_names
from blt.formats.opening import open_model
from blt.models.base import Model
from blt.models.construction import initialised, is_built_in, skeleton
from blt.nn.attention import choose_backend
from blt.nn.layers import first_weight, first_weights
from blt.nn.mixers.attention import Attention
from blt.objective import Objective
from blt.training.acceleration import checkpoint_activations, compile_layers, join_tables, use_attention
from blt.training.budget import steps_within
from blt.training.config import RunConfig
from blt.training.freezing import adapters
from blt.training.optimizer import prepare_weights
from blt.training.planning.memory import state_bytes

log = logging.getLogger(__name__)

CPU = torch.device("cpu")


def check_fits(config: RunConfig) -> None:
    """Refuse what cannot work on this hardware, before any data is read."""
    device = torch.device(launch.device_type(config.trainer))
    model, topology = skeleton(config.model), Topology.of_this_job(config.trainer)
    _prepare(model, config, device)
    require(
        not config.optimizer.lora_rank
        or config.init_from
        or config.continue_from
        or checkpoints_in(config.run_dir),
        "LoRA trains adapters alone, so the other weights would stay random.\n"
        "Name a trained model with init_from, or choose an optimizer without lora_rank.",
    )
    sharded = {table for each in shardable(model, topology) for table in each.hash_tables}
    require(
        topology.ranks == 1
        or all(each in sharded for each in model.modules() if getattr(each, "sparse", False)),
        "On several ranks, optimizer.sparse_hash_updates needs trainer.shard_tables=true, and tables that are "
        "unchanged and have a row for each rank.",
    )
    _check_attention(config, model, device)
    if config.objective:
        config.objective.checked_class(Objective)
    # With long patches, which are cheap, so that only a hopeless budget is refused this early.
    steps_within(config, 2 * config.patcher.expected_patch_size if config.patcher else config.model.context)
    on_gpu = device.type == "cuda"
    memory = (
        torch.cuda.get_device_properties(device).total_memory if on_gpu else psutil.virtual_memory().total
    )
    needed = state_bytes(model, config.optimizer, topology)
    require(
        needed < memory,
        f"The model's weights, gradients and optimizer state take {needed / 1e9:,.1f} GB, and the device has "
        f"{memory / 1e9:,.1f} GB of memory.\n"
        "Choose a smaller model, or trainer=fsdp with more devices; `blt plan` compares them.",
    )


def _prepare(model: Model, config: RunConfig, device: torch.device) -> None:
    in_bf16 = launch.compute_dtype(config.trainer, device) == torch.bfloat16
    prepare_weights(model, config.optimizer, config.seed, config.freezes_in_bf16(in_bf16))


def _check_attention(config: RunConfig, model: Model, device: torch.device) -> None:
    dtype = launch.compute_dtype(config.trainer, device)
    for width in {module.config.head_width for module in model.modules() if isinstance(module, Attention)}:
        choose_backend(config.trainer.attention, device, dtype, width)


def new_model(config: RunConfig) -> Model:
    """A built-in model is shapes alone. A user's constructor may do anything, so it runs on real weights."""
    return (skeleton if is_built_in(config.model) else initialised)(config.model, config.model_seed)


def place_model(model: Model, config: RunConfig, device: torch.device, mesh: Mesh | None) -> None:
    """Shard it and give it memory. `starting_weights` then has the values that it lacks."""
    hardware, is_empty = config.trainer, is_built_in(config.model)
    dtype = launch.compute_dtype(hardware, device)
    _prepare(model, config, device)
    use_attention(model, hardware.attention)
    if hardware.compile is True:
        compile_layers(model)
    if hardware.activation_checkpointing:
        checkpoint_activations(model)
    if mesh:
        shard_tables(model, mesh)
    if mesh and hardware.strategy == "fsdp":
        fsdp.shard(model, model.shard_units(), mesh, dtype)
        if not is_empty:
            fsdp.allow_unused_weights(model)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    log.info(
        f"{config.model._target_ or config.model.kind}: {sum(weight.numel() for weight in model.parameters()):,} "
        f"parameters on {ranks.world_size()} × {device.type} in {str(dtype).removeprefix('torch.')}."
        + f" {trained:,} of them train."
        * any(not weight.requires_grad for weight in model.parameters())
    )
    model.to_empty(device=device) if is_empty else model.to(device)
    join_tables(model, keep_values=not is_empty)


def starting_weights(config: RunConfig, model: Model, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    held = plain_names(model.state_dict())
    yield from ((held.get(name, name), value) for name, value in _plain_weights(config, model, device))
    for name, layer in adapters(model):
        yield f"{name}.weight", first_weight(layer, config.seed, name).to(device)


def _plain_weights(config: RunConfig, model: Model, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    rows = table_rows(model)
    if config.init_from:
        yield from open_model(config.init_from, config.trust_code).weights.items(device, torch.float32, rows)
        return
    if is_built_in(config.model):
        yield from ((name, value.to(device)) for name, value in first_weights(model, config.seed, rows))
    if config.latent_from:
        yield from Llama.open(config.latent_from).latent_weights(device)
