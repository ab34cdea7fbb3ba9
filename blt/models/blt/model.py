"""The Byte Latent Transformer."""

import re
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from torch import Tensor, nn

from blt.batch import Batch
from blt.models.base import Model
from blt.models.blt.cache import BLTCache
from blt.models.blt.config import BLTSizes, activation_bytes, flops_per_byte, paper_flops_per_byte
from blt.models.blt.parts import LatentTransformer, LocalDecoder, LocalEncoder
from blt.models.cache import Cache
from blt.nn.cache import CacheSize
from blt.nn.config import Activations, TransformerConfig


@dataclass(frozen=True, kw_only=True)
class BLTConfig(BLTSizes):
    kind: str = "blt"

    needs_patches: ClassVar[bool] = True
    builds_on_meta = is_causal = is_static = True

    def build(self) -> "BLT":
        return BLT(self)

    def flops_per_byte(self, patch_size: float) -> float:
        return flops_per_byte(self, patch_size)

    def activation_bytes(self, patch_size: float, kept: Activations) -> float:
        return activation_bytes(self, patch_size, kept)

    def other_flops(self, patch_size: float) -> dict[str, float]:
        return {"forward_by_the_paper": paper_flops_per_byte(self, patch_size)}

    def with_latent(self, stack: TransformerConfig) -> Self:
        return replace(self, latent=stack)

    @property
    def stage(self) -> str:
        return "blt"


class BLT(Model):
    config: BLTConfig
    can_share_prefixes = True
    layers_in_steps = ("encoder", "latent", "decoder")

    def __init__(self, config: BLTConfig) -> None:
        super().__init__(config)
        self.encoder = LocalEncoder(config)
        self.latent = LatentTransformer(config)
        self.decoder = LocalDecoder(config)

    def forward(self, batch: Batch) -> Tensor:
        """Next-byte logits, one row per position."""
        byte_states, patch_states = self.encoder(batch)
        patch_states = self.latent(patch_states, batch.layout)
        return self.decoder(byte_states, patch_states, batch)

    def state_layers(self) -> dict[str, nn.Module]:
        return {
            "encoder": self.encoder.transformer.layers[-1],
            "patches": self.latent,
            "bytes": self.decoder.norm,
        }

    def runs_per_byte(self, name: str, patch_size: float) -> float:
        if re.match(r"encoder\.cross_attention\.\d+\.(q|out)\b|decoder\.cross_attention\.\d+\.kv\b", name):
            return self.config.cross_attention.k / patch_size
        return 1 / patch_size if name.startswith("latent.") or ".patch_projection" in name else 1

    def new_cache(self, capacity: CacheSize) -> Cache:
        return BLTCache(self.encoder, self.latent, self.decoder, capacity)
