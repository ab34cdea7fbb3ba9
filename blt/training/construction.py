"""Builds the model for training: on the meta device, then sharded, and only then in memory."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from blt import ranks
from blt.errors import require
from blt.formats.llama import Llama
from blt.formats.opening import open_model
from blt.formats.stored import skeleton
from blt.models.base import Model
from blt.models.blt_config import BLTConfig
from blt.models.megabyte import MegabyteConfig
from blt.models.token_lm import TokenLMConfig
from blt.nn.attention import choose_backend
from blt.nn.layers import initial_weights
from blt.nn.transformer import Transformer
from blt.patching.fixed import StridedConfig
from blt.patching.tokenization import TokenizationConfig
from blt.patching.vocabulary import TRAINABLE, obtain_tokenizer
from blt.training import launch
from blt.training.acceleration import checkpoint_activations, compile_layers, use_attention
from blt.training.config import RunConfig
from blt.training.optimizer import prepare_weights
from blt.training.planning import state_bytes
from blt.training.sharding import shard

log = logging.getLogger(__name__)

_LLAMA_LR_SCALE = 0.1


def with_inherited_model(config: RunConfig, context: int | None) -> RunConfig:
    """The config with the shapes and patcher that `init_from`, `latent_from` or a baseline dictates."""
    if config.init_from:
        stored = open_model(config.init_from, config.trust_code)
        model = replace(stored.config, context=context or stored.config.context)
        require(not config.recalibrate or model.kind == "blt", "recalibrate applies to a BLT only.")
        if not stored.patcher:
            return replace(config, model=model, patcher=None)
        return replace(
            config, model=model, patcher=config.patcher if config.recalibrate else stored.patcher[0].config
        )
    if isinstance(config.model, MegabyteConfig):
        return replace(config, patcher=StridedConfig(patch_size=config.model.patch_size))
    if isinstance(config.model, TokenLMConfig):
        name, size = config.model.tokenizer, config.model.vocab_size
        size = size if name in TRAINABLE else obtain_tokenizer(name, size, list).get_vocab_size()
        tokenization = TokenizationConfig(tokenizer=name, vocab_size=size)
        return replace(config, model=replace(config.model, vocab_size=size), patcher=tokenization)
    if not config.latent_from:
        return config
    assert isinstance(config.model, BLTConfig)
    scales = dict(config.optimizer.lr_scale)
    scales["latent"] = scales.get("latent") or _LLAMA_LR_SCALE
    return replace(
        config,
        model=replace(config.model, latent=Llama.open(config.latent_from).config),
        optimizer=replace(config.optimizer, lr_scale=scales),
    )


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
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    needed = state_bytes(model, config.optimizer) / shard_count(config)
    require(
        needed < memory,
        f"The model's weights, gradients and optimizer state take {needed / 1e9:,.1f} GB, and the device has "
        f"{memory / 1e9:,.1f} GB of memory.\n"
        "Choose a smaller model, or trainer=fsdp with more devices; `blt plan` compares them.",
    )


def _attention_backends(config: RunConfig, model: Model, device: torch.device) -> list[str]:
    dtype = launch.compute_dtype(config.trainer, device)
    widths = {module.config.head_width for module in model.modules() if isinstance(module, Transformer)}
    return sorted({choose_backend(config.trainer.attention, device, dtype, width) for width in widths})


def build_model(config: RunConfig, device: torch.device, dtype: torch.dtype) -> Model:
    """Its weights have memory, but no values yet."""
    hardware, model = config.trainer, skeleton(config.model)
    prepare_weights(model, config.optimizer)
    use_attention(model, hardware.attention)
    if hardware.compile:
        compile_layers(model)
    if hardware.activation_checkpointing:
        checkpoint_activations(model)
    if hardware.strategy == "fsdp" and ranks.world_size() > 1:
        shard(model, device, dtype, replicas=ranks.world_size() // shard_count(config))
    log.info(
        f"{config.model.kind}: {sum(weight.numel() for weight in model.parameters()):,} parameters on "
        f"{ranks.world_size()} × {device.type} in {str(dtype).removeprefix('torch.')}, "
        f"attention back end: {' and '.join(_attention_backends(config, model, device)) or 'none'}."
    )
    return model.to_empty(device=device)


def first_weights(config: RunConfig, model: Model, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    if config.init_from:
        yield from open_model(config.init_from, config.trust_code).weights.items(device, torch.float32)
        return
    yield from initial_weights(model, config.seed, device)
    if config.latent_from:
        yield from Llama.open(config.latent_from).latent_weights(device)
