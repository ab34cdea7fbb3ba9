"""Low-rank adapters (LoRA), and the precision of the frozen weights beside them."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from blt.config.plugins import import_quickly
from blt.errors import require
from blt.formats.lora_merge import ADAPTER
from blt.models.base import Model
from blt.models.build import seeded
from blt.nn.layers import first_weight
from blt.training.config import OptimizerConfig


def _unshared(model: nn.Module, cls: type[nn.Module]) -> dict[str, nn.Module]:
    """Layers of just that class whose weight no other layer has."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    return {
        name: layer
        for name, layer in model.named_modules()
        if type(layer) is cls and uses[getattr(layer, "weight", None)] == 1  # type: ignore[index]
    }


def add_adapters(model: Model, config: OptimizerConfig, seed: int) -> None:
    """Each linear layer that is not frozen gets one, within `lora_parts` if those are named. They train in its place."""
    if not config.lora_rank or any(adapters(model)):
        return
    require(
        find_spec("peft"), 'optimizer.lora_rank needs an extra: pip install "byte-latent-transformer[lora]"'
    )
    in_full = {
        weight
        for name, weight in model.named_parameters()
        if weight.requires_grad
        and (
            "task_head" in (parts := {*model.parts_of(name)})
            or (config.lora_parts and not parts & {*config.lora_parts})
        )
    }
    linears = _unshared(model, nn.Linear).items()
    names = [name for name, layer in linears if layer.weight.requires_grad and layer.weight not in in_full]
    require(names, "optimizer.lora_rank finds no linear layer to adapt that is not frozen.")
    peft = import_quickly("peft")
    settings = peft.LoraConfig(
        r=config.lora_rank,
        lora_alpha=config.lora_rank * config.lora_scale,
        target_modules="|".join(map(re.escape, names)),
    )
    with seeded(seed):
        peft.inject_adapter_in_model(settings, model, ADAPTER)
    for weight in in_full:
        weight.requires_grad_()
    for name in names:
        # Under autocast, peft would copy each input to fp32 and back.
        vars(model.get_submodule(name))["cast_input_dtype_enabled"] = False
    for name, layer in adapters(model):
        # As in peft, the product starts at zero. Ours are the same on any device and under any sharding.
        vars(layer)["init_std"] = layer.in_features**-0.5 if ".lora_A." in name else 0.0
        if not layer.weight.is_meta:
            layer.weight.data.copy_(first_weight(layer, seed, name))


def adapters(model: nn.Module) -> Iterator[tuple[str, nn.Linear]]:
    """Both factors of each."""
    for name, layer in model.named_modules():
        if name.endswith((f".lora_A.{ADAPTER}", f".lora_B.{ADAPTER}")) and isinstance(layer, nn.Linear):
            yield name, layer


def keep_frozen_in_bf16(model: Model) -> None:
    """Matrices and hash tables. The rest stays in fp32."""
    linears, embeddings = _unshared(model, nn.Linear), _unshared(model, nn.Embedding)
    tables = [
        layer for name, layer in embeddings.items() if "hash_tables" in model.parts_of(f"{name}.weight")
    ]
    for layer in (*linears.values(), *tables):
        if not (weight := layer.get_parameter("weight")).requires_grad:
            layer.weight = nn.Parameter(weight.detach().bfloat16(), requires_grad=False)
            if isinstance(layer, nn.Linear):
                vars(layer)["forward"] = partial(_in_the_inputs_precision, layer)


def _in_the_inputs_precision(layer: nn.Linear, x: Tensor) -> Tensor:
    if torch.is_autocast_enabled(x.device.type):
        return F.linear(x, layer.weight, layer.bias)
    product: Tensor = _Widened.apply(x, layer.weight)  # type: ignore[no-untyped-call]
    return product if layer.bias is None else product + layer.bias


class _Widened(torch.autograd.Function):
    """Autograd would keep each widened weight until the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return F.linear(x, weight.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad @ ctx.saved_tensors[0].to(grad.dtype), None
