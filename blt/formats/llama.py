"""A Llama's layers as the start of the latent transformer (the paper's section 6.2)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import torch
from einops import rearrange
from torch import Tensor, nn

from blt.files import read_json
from blt.formats.locating import locate
from blt.formats.naming import naming
from blt.formats.settings import Settings
from blt.formats.tensors import TensorFiles, Weights
from blt.formats.transformers import stack_values
from blt.nn.config import TransformerConfig
from blt.nn.transformer import Transformer
from blt.schema import parse


@dataclass(frozen=True)
class Llama:
    config: TransformerConfig
    weights: Weights

    @classmethod
    def open(cls, name: str) -> Self:
        """From a folder or hub id in the layout of transformers."""
        folder = locate(name)
        settings = Settings(read_json(folder / "config.json"), f"{folder / 'config.json'}: ")
        settings.expect(model_type=("llama", "mistral"))
        values = stack_values(settings, 10_000.0) | {"window": settings.get("sliding_window")}
        config = parse(TransformerConfig, values, settings.origin)
        with torch.device("meta"):
            layers = nn.ModuleDict({"transformer": Transformer(config)})
        return cls(config, Weights(TensorFiles(folder), layers, naming(layers, "transformers", "model.")))

    def latent_weights(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Under their names in a BLT."""
        rotated = self.config.width + self.config.key_width
        for name, value in self.weights.items(device, torch.float32):
            if name.endswith("qkv.weight"):
                # Its RoPE pairs the two halves of a head; ours pairs neighbours.
                value[:rotated] = rearrange(
                    value[:rotated], "(h half d) w -> (h d half) w", half=2, d=self.config.head_width // 2
                )
            yield f"latent.{name}", value
