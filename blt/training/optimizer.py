"""AdamW, with Muon for matrices and row-wise updates for hash tables as options; clipping; schedules."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from blt.compiling import varying
from blt.distributed.launch import Mesh
from blt.distributed.sharding import held_rows, local, on_one_rank_each, total_norm
from blt.errors import require
from blt.models.base import Model
from blt.nn.layers import TiedHead
from blt.training.config import OptimizerConfig
from blt.training.lora import add_adapters, keep_frozen_in_bf16

_MUON_MOMENTUM = 0.95
# Weights, their gradients, and the running means of those and of their squares.
Columns = Sequence[list[Tensor]]
# Of the polynomial that each step applies to the singular values.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315


def lr_factor(config: OptimizerConfig, step: int, steps: int, spent: float = 0.0) -> float:
    """Of the peak rate, for the update that follows `step` finished ones. `spent` is the share of a budget, if known."""
    warmup = min(config.warmup_steps, steps // 2)
    if step < warmup:
        return (step + 1) / warmup
    progress = min(max((spent * steps or step) - warmup, 0) / (steps - warmup), 1)
    if config.schedule == "cosine":
        left = (1 + math.cos(math.pi * progress)) / 2
    else:
        left = min((1 - progress) / config.decay_fraction, 1)
    return config.final_lr_fraction + (1 - config.final_lr_fraction) * left


def prepare_weights(
    model: Model, config: OptimizerConfig, seed: int = 0, frozen_in_bf16: bool = False
) -> None:
    """Freeze parts, add adapters and make gradients sparse. This must come before sharding."""
    present = {part for name, _ in model.named_parameters() for part in model.parts_of(name)}
    for part in (
        *config.freeze,
        *config.lora_parts,
        *(part for part, scale in config.lr_scale.items() if scale),
    ):
        require(
            part in present,
            f"optimizer: this model has no {part} to freeze, adapt or scale. Its parts are {', '.join(sorted(present))}.",
        )
    for name, weight in model.named_parameters():
        parts, module = model.parts_of(name), model.get_submodule(name.rpartition(".")[0])
        if set(parts) & set(config.freeze):
            weight.requires_grad_(False)
        if isinstance(module, nn.Embedding) and "hash_tables" in parts:
            module.sparse = config.sparse_hash_updates
    add_adapters(model, config, seed)
    if frozen_in_bf16:
        keep_frozen_in_bf16(model)
    require(
        any(weight.requires_grad for weight in model.parameters()),
        "optimizer.freeze leaves nothing to train.",
    )


def treatment(model: Model, name: str, config: OptimizerConfig) -> tuple[str, float, float]:
    """A weight's method, peak rate and decay."""
    module, parts = model.get_submodule(name.rpartition(".")[0]), model.parts_of(name)
    scales = (value or 1.0 for part, value in config.lr_scale.items() if part in parts)
    scale = math.prod(scales) * model.rate_of(name)
    if "task_head" in parts:
        return "adamw", config.task_head_lr * scale, 0.0
    if isinstance(module, nn.Embedding):
        lr = config.lr * config.embedding_lr_scale * scale
        if config.base_width and any(
            isinstance(each, TiedHead) and each.table is module for each in model.modules()
        ):
            lr *= config.base_width / module.embedding_dim
        return "rows" if module.sparse else "adamw", lr, config.embedding_weight_decay
    if model.get_parameter(name).ndim < 2:
        return "adamw", config.lr * scale, 0.0
    if config.name == "muon" and isinstance(module, nn.Linear) and not name.endswith("head.weight"):
        return "muon", config.muon_lr * scale, config.weight_decay
    # As in muP: Adam moves each output by the sum over its inputs, where Muon's steps have one size at any width.
    inputs = module.in_features if isinstance(module, nn.Linear) and ".lora_B." not in name else None
    wider = inputs / config.base_width if inputs and config.base_width else 1
    return "adamw", config.lr * scale / wider, config.weight_decay * wider


def _coalesced(grad: Tensor) -> Tensor:
    """Autograd forgets that a gradient was, and checking takes less than sorting."""
    if grad.is_cpu and bool((grad._indices()[0].diff() > 0).all()):
        return grad._coalesced_(True)
    return grad.coalesce()


def _in_large_units(rows: Tensor) -> Tensor:
    """index_copy_ takes one element at a time, whatever its size."""
    return rows.view(torch.complex128) if rows.shape[1] * rows.itemsize % 16 == 0 and rows.is_cpu else rows


class Optimizer(torch.optim.Optimizer):
    """Its state exists from the start and is keyed by name, so it loads in place under any sharding."""

    def __init__(self, model: Model, config: OptimizerConfig, mesh: Mesh | None = None) -> None:
        self.config, self.mesh = config, mesh
        self.compiled_adamw = CompiledAdamW(config) if is_compiled(model) else None
        self._scale: Tensor | None = None  # What the compiled update is yet to multiply its gradients by.
        self.names = {weight: name for name, weight in model.named_parameters() if weight.requires_grad}
        groups = defaultdict(list)
        for weight, name in self.names.items():
            groups[treatment(model, name, config)].append(weight)
        super().__init__(
            [
                {"params": weights, "method": method, "lr": lr, "weight_decay": decay}
                for (method, lr, decay), weights in groups.items()
            ],
            {},
        )
        for group in self.param_groups:
            for weight in group["params"]:
                self.state[weight]["mean"] = torch.zeros_like(weight)
                if config.average_steps:
                    self.state[weight]["average"] = torch.zeros_like(weight)
                if group["method"] != "muon":
                    self.state[weight]["square"] = torch.zeros_like(weight)
                    self.state[weight]["step"] = torch.zeros((), device=weight.device)

    def named_state(self) -> Iterator[tuple[str, Tensor]]:
        for weight, name in self.names.items():
            yield from ((f"{name}.{key}", value) for key, value in self.state[weight].items())

    def averages(self) -> dict[str, Tensor]:
        """By weight. Empty unless weights are averaged."""
        return {
            name: self.state[weight]["average"]
            for weight, name in self.names.items()
            if self.config.average_steps
        }

    @torch.no_grad()
    def update_averages(self, steps_done: int) -> None:
        """A plain mean at first, so that the start leaves no trace."""
        if span := self.config.average_steps:
            weights, averages = (
                [local(each) for each in column] for column in (self.names, self.averages().values())
            )
            torch._foreach_lerp_(averages, weights, 1 / min(steps_done, span))

    @torch.no_grad()
    def swap_averages(self) -> None:
        """Puts the averages into the model, or takes them out again."""
        for weight, average in zip(self.names, self.averages().values(), strict=False):
            held = local(weight).clone()
            local(weight).copy_(local(average))
            local(average).copy_(held)

    @torch.no_grad()
    def scale_and_clip(self, scale: Tensor) -> Tensor:
        """Multiply the gradients by `scale`, then clip them, in one pass. Returns the norm in between."""
        for weight in self.names:
            if weight.grad is not None and weight.grad.is_sparse:
                weight.grad = _coalesced(weight.grad)
        grads: dict[Tensor, Tensor] = {
            weight: grad.values() if grad.is_sparse else local(grad)
            for weight in self.names
            if (grad := weight.grad) is not None
        }
        norm = total_norm(grads) * scale
        if self.config.clip:
            scale = scale * (self.config.clip / (norm + 1e-6)).clamp(max=1)
        if self.compiled_adamw:
            later = {
                each for group in self.param_groups if group["method"] == "adamw" for each in group["params"]
            }
            self._scale, grads = (
                scale,
                {weight: grad for weight, grad in grads.items() if weight not in later},
            )
        if grads:
            torch._foreach_mul_(list(grads.values()), scale)
        return norm

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        for weight, state in self.state.items():
            # Lightning moves all state to the model's device but this, and the fused kernel needs it there.
            if "step" in state and state["step"].device != weight.device:
                state["step"] = state["step"].to(weight.device)
        with torch.no_grad():
            for group in self.param_groups:
                # A user's model may leave a weight out of a step.
                if used := [weight for weight in group["params"] if weight.grad is not None]:
                    update = {"adamw": self._dense, "rows": self._rows, "muon": self._muon}[group["method"]]
                    update(group | {"params": used})
        self._scale = None
        return loss

    def _dense(self, group: dict[str, Any]) -> None:
        weights = group["params"]
        states = [self.state[weight] for weight in weights]
        columns = [weights, [weight.grad for weight in weights]]
        columns += [[state[key] for state in states] for key in ("mean", "square")]
        columns, steps = [list(map(local, column)) for column in columns], [state["step"] for state in states]
        if self.compiled_adamw and self._scale is not None:
            self.compiled_adamw(group, columns, steps, self._scale)
        else:
            fused_adamw(self.config, group, columns, steps)

    def _rows(self, group: dict[str, Any]) -> None:
        """AdamW on the rows that the batch touched. The others keep their values and moments."""
        for weight in group["params"]:
            grad, state = weight.grad.coalesce(), self.state[weight]
            rows = grad.indices()[0] - held_rows(weight).start
            tables = [local(each) for each in (weight, state["mean"], state["square"])]
            values, mean, square = (table.index_select(0, rows) for table in tables)
            fused_adamw(self.config, group, [[values], [grad.values()], [mean], [square]], [state["step"]])
            for table, updated in zip(tables, (values, mean, square), strict=True):
                _in_large_units(table).index_copy_(0, rows, _in_large_units(updated))

    def _muon(self, group: dict[str, Any]) -> None:
        alike = defaultdict(list)
        for weight in group["params"]:
            alike[weight.shape].append(weight)
        for (rows, columns), weights in alike.items():
            # Small matrices go through the iteration together.
            size = max(2**24 // (rows * columns), 1) * (self.mesh.topology.ranks if self.mesh else 1)
            for start in range(0, len(weights), size):
                chunk = weights[start : start + size]
                updates = self._orthogonalized(torch.stack([self._direction(each) for each in chunk]), rows)
                for weight, update in zip(chunk, updates, strict=True):
                    local(weight).mul_(1 - group["lr"] * group["weight_decay"])
                    local(weight).sub_(update, alpha=group["lr"] * max(rows / columns, 1) ** 0.5)

    def _direction(self, weight: Any) -> Tensor:
        grad = local(weight.grad)
        return grad.lerp(local(self.state[weight]["mean"]).lerp_(grad, 1 - _MUON_MOMENTUM), _MUON_MOMENTUM)

    def _orthogonalized(self, parts: Tensor, rows: int) -> Tensor:
        return on_one_rank_each(orthogonalize, parts, rows, self.mesh) if self.mesh else orthogonalize(parts)


def is_compiled(model: Model) -> bool:
    return "_call_forward" in vars(model)


def fused_adamw(
    config: OptimizerConfig, group: dict[str, Any], columns: Columns, steps: list[Tensor]
) -> None:
    (weights, grads, means, squares), (beta1, beta2) = columns, config.betas
    options = {"lr": group["lr"], "weight_decay": group["weight_decay"], "eps": config.eps}
    adamw(
        *(weights, grads, means, squares, [], steps),
        **options,
        beta1=beta1,
        beta2=beta2,
        fused=True,
        amsgrad=False,
        maximize=False,
    )


class CompiledAdamW:
    """Also scales the gradients as it reads them, which spares clipping a pass over all of them."""

    def __init__(self, config: OptimizerConfig) -> None:
        self.config = config

    @cached_property
    def _compiled(self) -> Callable[..., None]:
        return torch.compile(_update)

    def __call__(self, group: dict[str, Any], columns: Columns, steps: list[Tensor], scale: Tensor) -> None:
        torch._foreach_add_(steps, 1)
        # As numbers, these would be compiled in.
        rate, decay = (
            scale.new_full((), value) for value in (group["lr"], group["lr"] * group["weight_decay"])
        )
        for step, *tensors in zip(steps, *columns, strict=True):
            if all(each.is_contiguous() for each in tensors):  # One graph then serves every shape.
                tensors = [varying(each.view(-1).detach()) for each in tensors]
            self._compiled(*tensors, step, scale, rate, decay, self.config)


def _update(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    step: Tensor,
    scale: Tensor,
    rate: Tensor,
    decay: Tensor,
    config: OptimizerConfig,
) -> None:
    (beta1, beta2), grad = config.betas, grad * scale
    mean.lerp_(grad, 1 - beta1)
    square.lerp_(grad * grad, 1 - beta2)
    size = (square / (1 - beta2**step)).sqrt() + config.eps
    weight.sub_(decay * weight + rate / (1 - beta1**step) * mean / size)


def orthogonalize(matrices: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring the singular values of each matrix near 1."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.mT if tall else matrices
    # Most CPUs have no bf16 units.
    x = (x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)).to(torch.bfloat16 if x.is_cuda else x.dtype)
    is_oblong = x.dtype != torch.bfloat16 and x.shape[-1] >= 2 * x.shape[-2]
    x = _iterated_on_squares(x) if is_oblong else _iterated(x)
    return (x.mT if tall else x).to(matrices.dtype)


def _higher_terms(gram: Tensor) -> Tensor:
    return torch.baddbmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC)


def _factor(gram: Tensor) -> Tensor:
    factor = _higher_terms(gram)
    factor.diagonal(dim1=1, dim2=2).add_(_LINEAR)
    return factor


def _iterated(x: Tensor) -> Tensor:
    for _ in range(5):
        x = torch.baddbmm(x, _higher_terms(x @ x.mT), x, beta=_LINEAR)
    return x


def _iterated_on_squares(x: Tensor) -> Tensor:
    """The same, with two products of the full size in place of ten. It needs more precision than bf16 has."""
    gram = x @ x.mT
    total = factor = _factor(gram)
    for _ in range(4):
        gram = factor @ gram @ factor
        factor = _factor(gram)
        total = factor @ total
    return total @ x
