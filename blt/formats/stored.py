"""A model on disk, in any layout, before its weights are read."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch
from torch import Tensor, nn

from blt.formats.tensors import Weights
from blt.models.base import Model, ModelConfig
from blt.models.construction import skeleton
from blt.patching.base import Patcher
from blt.patching.entropy_pass import EntropyPass, EntropySource, entropy_source

M = TypeVar("M", bound=nn.Module)


def with_tensors(module: M, tensors: Mapping[str, Tensor]) -> M:
    """Takes them as they are, with no copy. Layers that shared a tensor still do."""
    held = module.state_dict(keep_vars=True)
    new = {
        id(held[name]): nn.Parameter(value, requires_grad=False)
        if isinstance(held[name], nn.Parameter)
        else value
        for name, value in tensors.items()
    }
    module.load_state_dict({name: new[id(old)] for name, old in held.items()}, assign=True)
    return module


def filled(module: M, weights: Weights, device: torch.device, dtype: torch.dtype) -> M:
    with_tensors(module, dict(weights.items(device, dtype))).to(device)
    # Buffers that are not saved have the values that the constructor gave them.
    for buffer in module.buffers():
        buffer.data = buffer.data.to(dtype) if buffer.is_floating_point() else buffer.data
    return module.eval()


@dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    weights: Weights
    patcher: tuple[Patcher, Weights | None] | None = None  # With no weights if it has its values already.
    patch_size: float | None = None  # In training.
    seed: int = 0  # That the model was built with.
    step: int | None = None  # Of a checkpoint, or of a run's best model.

    def with_context(self, context: int | None) -> Self:
        return self if context is None else replace(self, config=self.config.with_context(context))

    def load_model(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Model:
        return filled(skeleton(self.config, self.seed), self.weights, device, dtype)

    def load_patcher(self, device: torch.device) -> Patcher | None:
        """Always in fp32, so that the model's precision cannot move a boundary."""
        if self.patcher is None:
            return None
        patcher, weights = self.patcher
        return filled(patcher, weights, device, torch.float32) if weights else patcher.to(device).eval()

    def entropy_pass(self) -> EntropyPass | None:
        """That of its patcher, with no weights loaded."""
        return self.patcher[0].entropy_pass() if self.patcher else None

    def load_entropy_source(self, device: torch.device) -> EntropySource:
        """The entropy model inside a BLT, or else the model itself."""
        patcher = self.load_patcher(device)
        inner = patcher.entropy_pass() if patcher else None
        return inner.source if inner else entropy_source(self.load_model(device))
