"""Gets a model ready to train: built, checked, compiled, sharded, and only then in memory with its first weights."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from itertools import accumulate
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from blt.batch import Batch
from blt.compiling import varying
from blt.distributed import fsdp, launch, ranks
from blt.distributed.hash_tables import shard_tables, shardable, table_rows
from blt.distributed.launch import Mesh, Topology
from blt.errors import require
from blt.formats.checkpoint import checkpoints_in
from blt.formats.llama import Llama
from blt.formats.load import open_model
from blt.formats.lora_merge import plain_names
from blt.formats.weights import StoredModel, stored_tensors
from blt.inference.language_model import LanguageModel
from blt.models.base import Model, evaluating
from blt.models.build import deferred_weights, initialised, materialise, skeleton
from blt.models.label_head import label_head_of
from blt.nn.hash_embedding import HashEmbedding
from blt.nn.kernels import table_lookup
from blt.nn.kernels.attention import Backend, choose_backend
from blt.nn.layers import Layer, first_weight
from blt.nn.mixers.attention import Attention
from blt.objective import Objective
from blt.training.config import RunConfig
from blt.training.flops import steps_within
from blt.training.lora import adapters
from blt.training.memory import state_bytes
from blt.training.optimizer import prepare_weights

log = logging.getLogger(__name__)

CPU = torch.device("cpu")
COMPILED_METHODS = ("_call_forward", "_cross_entropy")
_POSITIONS = 96
_FAINT = 1e-3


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


def place_model(model: Model, config: RunConfig, device: torch.device, mesh: Mesh | None) -> None:
    """Shard it and give it memory. `starting_weights` then has the values that it lacks."""
    hardware = config.trainer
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
        if not config.model.declares("is_static"):
            fsdp.allow_unused_weights(model)
    trained = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    log.info(
        f"{config.model._target_ or config.model.kind}: {sum(weight.numel() for weight in model.parameters()):,} "
        f"parameters on {ranks.world_size()} × {device.type} in {str(dtype).removeprefix('torch.')}."
        + f" {trained:,} of them train."
        * any(not weight.requires_grad for weight in model.parameters())
    )
    has_values = not any(weight.is_meta for weight in model.parameters())
    materialise(model, device)
    join_tables(model, keep_values=has_values)


def starting_weights(config: RunConfig, model: Model, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    held = plain_names(model.state_dict())
    yield from ((held.get(name, name), value) for name, value in _plain_weights(config, model, device))
    for name, layer in adapters(model):
        yield f"{name}.weight", first_weight(layer, config.seed, name).to(device)


def _plain_weights(config: RunConfig, model: Model, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    rows, held = table_rows(model), plain_names(stored_tensors(model))
    stored = open_model(config.init_from, config.trust_code) if config.init_from else None
    inherited = _inherited(config, stored) if stored else []
    new = deferred_weights(model, config.seed, rows, but_for={held[name] for name in inherited})
    yield from ((name, value.to(device)) for name, value in new)
    if stored:
        yield from stored.weights.items(device, torch.float32, rows, inherited)
    if config.latent_from:
        yield from Llama.open(config.latent_from).latent_weights(device)


def _inherited(config: RunConfig, stored: StoredModel) -> list[str]:
    """The tensors of `init_from` that mean the same in the run's model. The log names the others."""
    old, new = _meanings(stored.skeleton()), _meanings(skeleton(config.model))
    kept = [name for name in new if old.get(name) == new[name]]
    require(kept, f"No weight of {config.init_from} fits this model. Leave out init_from, or the model keys.")
    for names, label in ((new, "New weights, which start afresh"), (old, f"Left out of {config.init_from}")):
        # A layer stands for its weights if none of them is kept.
        used = {prefix for name in kept for prefix in _prefixes(name)}
        others = (
            next(each for each in _prefixes(name) if each not in used) for name in names if name not in used
        )
        if listed := ", ".join(dict.fromkeys(others)):
            log.info(f"{label}: {listed}.")
    return kept


def _meanings(model: Model) -> dict[str, object]:
    """Each tensor's shape, and which n-grams a table is for, or which labels a head."""
    meanings: dict[str, object] = {name: value.shape for name, value in stored_tensors(model).items()}
    for name, layer in model.named_modules():
        if isinstance(layer, HashEmbedding):
            meanings |= {
                f"{name}.{key}": (meanings[f"{name}.{key}"], ngrams)
                for key, ngrams in layer.ngrams_by_weight().items()
                if f"{name}.{key}" in meanings
            }
    if head := label_head_of(model):
        meanings |= {
            name: (meanings[name], head.unit, head.names)
            for name in ("task_head.out.weight", "task_head.bias.weight")
        }
    return meanings


def _prefixes(name: str) -> Iterator[str]:
    return accumulate(name.split("."), "{}.{}".format)


def use_attention(model: nn.Module, backend: Backend) -> None:
    for module in model.modules():
        if isinstance(module, Attention):
            module.backend = backend


def join_tables(model: nn.Module, keep_values: bool = True) -> None:
    """So that each embedding reads all of its tables in one look-up. Call it once the model is on its device."""
    for module in model.modules():
        weights = module.plain_weights() if isinstance(module, HashEmbedding) else []
        if weights and not any(isinstance(each, DTensor) for each in weights):
            table_lookup.join(weights, keep_values)


def compile_layers(model: Model, backend: Any = "inductor") -> None:
    """Compile training's forward pass and loss, each as one graph where the model allows, and so their gradients.

    The numbers of bytes, patches and segments are symbolic from the start, so no later batch compiles anything.
    """
    torch.compiler.reset()  # The shapes of a sweep's earlier jobs would count against the limit on variants.
    for method in COMPILED_METHODS:
        setattr(model, method, _compiled_in_training(getattr(model, method), backend))


def _compiled_in_training(function: Callable[..., Any], backend: Any) -> Callable[..., Any]:
    compiled = torch.compile(function, backend=backend)

    def call(*arguments: Any) -> Any:
        # Validation is too brief to repay more compiling, and a filler's single position would force it.
        if not torch.is_grad_enabled() or len(arguments[0]) == 1:
            return function(*arguments)
        return compiled(*map(varying, arguments))

    return call


def checkpoint_activations(model: nn.Module) -> None:
    """Keep only each layer's input for the backward pass, and compute the rest again."""
    for module in model.modules():
        if isinstance(module, Layer):
            module.forward = partial(checkpoint, module.forward, use_reentrant=False)


@torch.no_grad()
def check_causal(lm: LanguageModel, sample: Batch, device: torch.device) -> float:
    """Refuses a model that reads the future, or other documents.

    Returns the size of the patches that it uses, which is 1 if it has none.
    """
    model, name = lm.model, type(lm.model).__name__
    if any(weight.is_meta for weight in model.parameters()):
        lm = LanguageModel(model := initialised(model.config, 0), lm.patcher)
    size = sum(weight.nbytes for weight in model.parameters())
    if device.type == "cuda" and size > torch.cuda.get_device_properties(device).total_memory / 3:
        device = torch.device("cpu")  # Where it has been built.
        lm = LanguageModel(model, deepcopy(lm.patcher).to(device) if lm.patcher else None)
    model.to(device)
    ids = max(sample.inputs.split(sample.segments.lengths), key=len)[:_POSITIONS].tolist()
    half, other = (len(ids) + 1) // 2, ids[::-1]
    agree = partial(torch.allclose, atol=2e-2 if device.type == "cuda" else 1e-3, equal_nan=True)
    # A token is predicted whole, so the tokens of a text's start may change with its end. Ids do not.
    reads_tokens = lm.patcher and lm.patcher.token_vocabulary()

    def logits(*segments: list[int]) -> Tensor:
        batch = Batch.of_inputs(segments)
        return model.run(batch.to(device) if reads_tokens else lm.prepare(batch)).logits

    require(
        not any(isinstance(each, nn.modules.batchnorm._BatchNorm) for each in model.modules()),
        f"{name} reads the future in training, through the statistics of a batch norm. Use LayerNorm or RMSNorm.",
    )
    with evaluating(model):
        layouts = model.run(lm.prepare(sample)).layouts
        with _awakened(model):
            whole = logits(ids)
            require(
                agree(logits(ids[:half]), whole[:half]),
                f"{name} reads the future: its predictions for a text's start change with the bytes after it.\n"
                "A convolution must be padded on the left only: batch.segments.recent does that.",
            )
            require(
                agree(logits(other, ids, other)[len(ids) : -len(ids)], whole),
                f"{name} reads across the edge between two documents, so its scores would depend on the batch.\n"
                "Keep each position to its own segment: see batch.segments, and batch.segments.recent.",
            )
    return len(sample) / layouts[0].count if layouts else 1.0


@contextmanager
def _awakened(model: nn.Module) -> Iterator[None]:
    """A layer that starts at zero, or behind a closed gate, hides what it reads until it has learnt."""
    generator, kept = torch.Generator().manual_seed(0), {}
    for weight in model.parameters():
        if (
            weight.numel()
            and weight.is_floating_point()
            and (weight.ndim < 2 or weight.norm(torch.inf) < _FAINT)
        ):
            kept[weight] = weight.data
            scale = 0.1 if weight.ndim < 2 else weight[0].numel() ** -0.5
            noise = torch.randn(weight.shape, generator=generator).mul_(scale).to(weight)
            weight.data = noise.add_(weight.data.clamp(-2, 2))
    try:
        yield
    finally:
        for weight, values in kept.items():
            weight.data = values
