"""A model on disk, in any layout, before its weights are read."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from blt.formats.tensors import Weights
from blt.models.base import Model, ModelConfig
from blt.patching.base import Patcher

M = TypeVar("M", bound=nn.Module)


def skeleton(config: ModelConfig) -> Model:
    """The model's shapes, in no memory."""
    with torch.device("meta"):
        return config.build()


def filled(module: M, weights: Weights, device: torch.device, dtype: torch.dtype) -> M:
    module.load_state_dict(dict(weights.items(device, dtype)), assign=True)
    return module.to(device).eval()


@dataclass(frozen=True)
class StoredModel:
    config: ModelConfig
    weights: Weights
    patcher: tuple[Patcher, Weights] | None = None
    patch_size: float | None = None  # In training.

    def load_model(self, device: torch.device, dtype: torch.dtype = torch.float32) -> Model:
        return filled(skeleton(self.config), self.weights, device, dtype)

    def load_patcher(self, device: torch.device) -> Patcher | None:
        """Always in fp32, so that the model's precision cannot move a boundary."""
        return filled(*self.patcher, device, torch.float32) if self.patcher else None
