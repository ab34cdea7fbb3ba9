"""What our settings and weights are called in Meta's layout and in that of transformers."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from torch import nn

from blt.errors import require
from blt.formats.weights import Naming, Piece
from blt.nn.hash_embedding import HashEmbedding
from blt.nn.mixers.attention import Attention

Layout = Literal["meta", "transformers"]
# Our name: (Meta's, transformers'). A weight that we fuse has several names, in order.
_BLOCK = {
    "attention_norm": ("attention_norm", "input_layernorm"),
    "qkv": ("attention.wq attention.wk attention.wv", "self_attn.q_proj self_attn.k_proj self_attn.v_proj"),
    "qkv_bias": ("", "self_attn.q_proj self_attn.k_proj self_attn.v_proj"),
    "query_gain": ("", "self_attn.q_norm"),
    "key_gain": ("", "self_attn.k_norm"),
    "out": ("attention.wo", "self_attn.o_proj"),
    "ffn_norm": ("ffn_norm", "post_attention_layernorm"),
    "gate_up": ("feed_forward.w1 feed_forward.w3", "mlp.gate_proj mlp.up_proj"),
    "down": ("feed_forward.w2", "mlp.down_proj"),
}
_CROSS_ATTENTION = {
    "query_norm": ("cross_attn_norm_q", "q_norm"),
    "key_norm": ("cross_attn_norm_kv", "k_norm"),
    "q": ("wq", "q_proj"),
    "kv": ("wk wv", "k_proj v_proj"),
    "out": ("wo", "o_proj"),
}
_OTHERS = {
    "embedding": ("tok_embeddings", "embed_tokens"),
    "embedding.ids": ("tok_embeddings", "embed_tokens"),
    "patch_projection": ("patch_embedding_projection", "patch_embedding_projection"),
    "projection": ("token_embedding_projection", "token_embedding_projection"),
    "norm": ("norm", "norm"),
    "head": ("output", "lm_head"),
}
_PARTS = {"encoder": "local_encoder.", "latent": "global_transformer.", "decoder": "local_decoder."}


@dataclass(frozen=True)
class Settings:
    values: Mapping[str, Any]
    origin: str

    def __getitem__(self, key: str) -> Any:
        require(self.values.get(key) is not None, f"{self.origin}{key} is missing.")
        return self.values[key]

    def get(self, key: str, default: Any = None) -> Any:
        return self.values.get(key, default)

    def section(self, key: str) -> "Settings":
        return Settings(self[key], f"{self.origin}{key}.")

    def expect(self, **supported: Any) -> None:
        """Each key must be absent or have this value; or one of them, if given a tuple."""
        for key, allowed in supported.items():
            options = allowed if isinstance(allowed, tuple) else (allowed,)
            require(
                self.get(key, options[0]) in options,
                f"{self.origin}{key}={self.get(key)!r} is not supported. It must be {' or '.join(map(repr, options))}.",
            )


def latent_window(trained_patches: int | None, context: int) -> int | None:
    """A released model's context can hold more patches than it was trained on. It attends no further than those."""
    return trained_patches if trained_patches and trained_patches < context else None


def naming(module: nn.Module, layout: Layout, prefix: str = "") -> Naming:
    """For a BLT, a byte or token LM, an entropy patcher or a latent transformer, stored under `prefix`."""
    column = int(layout == "transformers")

    def pieces(name: str) -> list[Piece]:
        path = name.removesuffix(".weight")
        owner = module.get_submodule(path.rpartition(".")[0])
        rows = len(module.get_parameter(name))
        if table := re.fullmatch(r"encoder\.embedding\.hash_tables\.(\d+)", path):
            if layout == "meta":
                return [Piece(f"encoder_hash_tok_embedding.{table[1]}.weight")]
            embedding = module.get_submodule("encoder.embedding")
            assert isinstance(embedding, HashEmbedding)
            stored = f"{prefix}encoder_hash_tok_embedding.weight"
            return [Piece(stored, rows, int(table[1]) * rows, embedding.config.tables * rows)]
        if path in ("decoder.head", "head") and layout == "transformers":
            return [Piece("lm_head.weight")]

        part, _, rest = path.partition(".")
        stem, rest = (prefix + _PARTS.get(part, ""), rest) if part in (*_PARTS, "source") else (prefix, path)
        if found := re.fullmatch(r"transformer\.layers\.(\d+)\.(\w+)", rest):
            stem, names = f"{stem}layers.{found[1]}.", _BLOCK[found[2]][column].split()
        elif found := re.fullmatch(r"cross_attention\.(\d+)\.(\w+)", rest):
            stem, names = f"{stem}cross_attn_layers.{found[1]}.", _CROSS_ATTENTION[found[2]][column].split()
        else:
            names = [_OTHERS[rest][column]]
        sizes = [rows // len(names)] * len(names)
        if isinstance(owner, Attention) and path.endswith((".qkv", ".qkv_bias")):
            sizes = [owner.config.query_width, owner.config.key_width, owner.config.key_width]
        ending = "bias" if path.endswith("_bias") else "weight"
        return [Piece(f"{stem}{each}.{ending}", size) for each, size in zip(names, sizes, strict=True)]

    return pieces
