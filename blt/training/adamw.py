"""AdamW's update in the two forms that training uses."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from blt.compiling import varying
from blt.training.config import OptimizerConfig

# Weights, their gradients, and the running means of those and of their squares.
Columns = Sequence[list[Tensor]]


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
