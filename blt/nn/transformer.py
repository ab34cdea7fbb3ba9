"""The one transformer block, and a stack of them."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor, nn

from blt.batch import Segments
from blt.nn.attention import Backend, attend
from blt.nn.config import TransformerConfig
from blt.nn.fused import swiglu
from blt.nn.layers import Linear, RMSNorm, TensorModule
from blt.nn.rope import rotate, rotations


class Span(NamedTuple):
    """Where a pass's positions lie and what they may see: whole segments, or a cache's next steps."""

    rotation: Tensor
    attend: Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, q, k, v)


class Block(TensorModule):
    """Llama's block. The parts before and after attention are separate, so that each compiles whole."""

    def __init__(self, config: TransformerConfig, layer: int) -> None:
        super().__init__()
        self.config, self.layer = config, layer
        self.attention_norm = RMSNorm(config.width, config.norm_eps)
        self.qkv = Linear(config.width, config.width + 2 * config.key_width, layer)
        self.out = Linear(config.width, config.width, layer)
        self.ffn_norm = RMSNorm(config.width, config.norm_eps)
        self.gate_up = Linear(config.width, 2 * config.hidden_width, layer)
        self.down = Linear(config.hidden_width, config.width, layer)

    def forward(self, x: Tensor, span: Span) -> Tensor:
        """[n, width] to [n, width]."""
        return self.after_attention(x, span.attend(self.layer, *self.before_attention(x, span.rotation)))

    def before_attention(self, x: Tensor, rotation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        heads, key_heads = self.config.heads, self.config.key_heads
        qkv = self.qkv(self.attention_norm(x)).unflatten(1, (heads + 2 * key_heads, -1))
        qk, v = qkv.split_with_sizes([heads + key_heads, key_heads], dim=1)
        q, k = rotate(qk, rotation).split_with_sizes([heads, key_heads], dim=1)
        # As a view, v would keep the unrotated queries and keys alive until the backward pass.
        return q, k, v.contiguous()

    def after_attention(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.out(attended.flatten(1))
        return x + self.down(swiglu(self.gate_up(self.ffn_norm(x))))


class Transformer(TensorModule):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config = config
        self.backend: Backend = "auto"
        self.layers = nn.ModuleList(Block(config, layer) for layer in range(config.layers))

    def span(self, segments: Segments) -> Span:
        return Span(
            rotations(self.config, segments.positions),
            lambda _, q, k, v: attend(q, k, v, segments, self.config.window, self.backend),
        )

    def forward(self, x: Tensor, span: Span) -> Tensor:
        for block in self.layers:
            x = block(x, span)
        return x
