"""Reads models of the Llama family in the layout of transformers: whole, or as a BLT's latent transformer."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from einops import rearrange
from torch import Tensor, nn

from blt.files import read_json
from blt.formats.llama_tokenizer import LlamaTokenizer, optional_json
from blt.formats.locating import locate
from blt.formats.naming import naming
from blt.formats.settings import Settings
from blt.formats.stored import StoredModel
from blt.formats.tensors import TensorFiles, Weights, refuse_extra_tensors
from blt.formats.transformers import stack_values
from blt.models.construction import skeleton
from blt.models.token_lm import TokenLMConfig
from blt.nn.config import TransformerConfig
from blt.nn.transformer import Transformer
from blt.patching.pretrained_tokens import PretrainedTokens, PretrainedTokensConfig
from blt.schema import parse

# By model_type, what each adds to a Llama. SmolLM2 is a llama.
FAMILIES: dict[str, dict[str, bool]] = {
    "llama": {},
    "mistral": {},
    "qwen2": {"qkv_bias": True},
    "qwen3": {"qk_norm": True, "qk_gain": True},
}
# In bytes. A window's logits, over a large vocabulary, take gigabytes from here on.
_LONGEST_DEFAULT_CONTEXT = 16_384
_HEAD, _EMBEDDING = "lm_head.weight", "embed_tokens.weight"


def _prefix(files: TensorFiles) -> str:
    """A model that was saved without its head has none."""
    return "" if "norm.weight" in files.shapes else "model."


def _weights(files: TensorFiles, module: nn.Module, is_tied: bool = False) -> Weights:
    pieces, embedding = naming(module, "transformers", _prefix(files)), _prefix(files) + _EMBEDDING
    # Of two tied weights, a file may hold either.
    instead = {embedding: _HEAD} if is_tied and embedding not in files.shapes else {}
    return Weights(
        files,
        module,
        lambda name: [each._replace(name=instead.get(each.name, each.name)) for each in pieces(name)],
    )


def _stack_values(settings: Settings) -> dict[str, Any]:
    settings.expect(model_type=tuple(FAMILIES), quantization_config=None, use_sliding_window=False)
    family = settings["model_type"]
    window = settings.get("sliding_window") if family == "mistral" else None
    return stack_values(settings, 10_000.0) | FAMILIES[family] | {"window": window}


@dataclass(frozen=True)
class Llama:
    """Its layers alone."""

    config: TransformerConfig
    weights: Weights

    @classmethod
    def open(cls, name: str) -> Self:
        """From a folder or hub id."""
        folder = locate(name)
        settings = Settings(read_json(folder / "config.json"), f"{folder / 'config.json'}: ")
        config = parse(TransformerConfig, _stack_values(settings), settings.origin)
        with torch.device("meta"):
            layers = nn.ModuleDict({"transformer": Transformer(config)})
        return cls(config, _weights(TensorFiles(folder), layers))

    def latent_weights(self, device: torch.device) -> Iterator[tuple[str, Tensor]]:
        """Under their names in a BLT, whose RoPE pairs neighbours where theirs pairs the two halves of a head."""
        config = self.config
        for name, value in self.weights.items(device, torch.float32):
            if name.endswith(("qkv.weight", "qkv_bias.weight", "query_gain.weight", "key_gain.weight")):
                rotated = value[: config.query_width + config.key_width]
                rotated.copy_(
                    rearrange(rotated, "(h half d) ... -> (h d half) ...", half=2, d=config.head_width // 2)
                )
            yield f"latent.{name}", value


def open_llama(folder: Path, description: dict[str, Any]) -> StoredModel:
    settings = Settings(description, f"{folder / 'config.json'}: ")
    values, files, text = _stack_values(settings), TensorFiles(folder), LlamaTokenizer(folder, description)
    template, special_ids = text.template_and_ids()
    is_tied = settings.get("tie_word_embeddings", False) and not _has_its_own_head(files)
    kept = {"generation_config": optional_json(folder, "generation_config"), "tokenizer_config": text.names}
    values |= {
        # A token has at least one byte, so a window never holds more than the model was trained on.
        "context": min(settings["max_position_embeddings"], _LONGEST_DEFAULT_CONTEXT) // 2 * 2,
        "positions": settings["max_position_embeddings"],
        "rope_halves": True,  # In another order, the sums of attention would round differently from theirs.
        "tokenizer": "pretrained",
        "vocab_size": settings["vocab_size"],
        "tie_embeddings": is_tied,
        "special_ids": special_ids,
        "chat_template": template,
        "export_settings": json.dumps(kept),
    }
    config = parse(TokenLMConfig, values, settings.origin)
    weights = _weights(files, skeleton(config), is_tied)
    # Some files also hold RoPE's frequencies, or a tied head a second time.
    refuse_extra_tensors(weights, but_for=("rotary_emb.inv_freq", _HEAD))
    patcher = PretrainedTokens(parse(PretrainedTokensConfig, config.required_patcher()), text.tokenizer)
    return StoredModel(config, weights, (patcher, None))


def _has_its_own_head(files: TensorFiles) -> bool:
    """transformers then unties the two, whatever the config says."""
    embedding = _prefix(files) + _EMBEDDING
    if not {_HEAD, embedding} <= files.shapes.keys():
        return False
    parts = (slice(start, start + 4096) for start in range(0, files.shapes[_HEAD][0], 4096))
    return not all(files.read(_HEAD, rows).equal(files.read(embedding, rows)) for rows in parts)
