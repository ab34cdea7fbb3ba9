"""Reads models of the Llama family in the layout of transformers: whole, or as a BLT's latent transformer."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from einops import rearrange
from torch import Tensor, nn

from blt import vocabulary
from blt.chat import ChatTemplate
from blt.errors import require
from blt.files import read_json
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


def _weights(folder: Path, module: nn.Module) -> Weights:
    return Weights(TensorFiles(folder), module, naming(module, "transformers", "model."))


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
        return cls(config, _weights(folder, layers))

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
    values = _stack_values(settings)
    require(
        (folder / "tokenizer.json").exists(),
        f"{folder} has no tokenizer.json. Write one with transformers: AutoTokenizer, then save_pretrained.",
    )
    tokenizer, named = (
        vocabulary.obtain_tokenizer(str(folder), 0, list),
        _optional(folder, "tokenizer_config"),
    )
    values |= {
        # A token has at least one byte, so a window never holds more than the model was trained on.
        "context": min(settings["max_position_embeddings"], _LONGEST_DEFAULT_CONTEXT) // 2 * 2,
        "rope_halves": True,  # In another order, the sums of attention would round differently from theirs.
        "tokenizer": "pretrained",
        "vocab_size": settings["vocab_size"],
        "tie_embeddings": settings.get("tie_word_embeddings", False),
        "special_ids": _special_ids(folder, description, named, tokenizer),
        "chat_template": _chat_template(folder, named, tokenizer),
    }
    config = parse(TokenLMConfig, values, settings.origin)
    weights = _weights(folder, skeleton(config))
    # Some files also hold RoPE's frequencies, or a tied head a second time.
    refuse_extra_tensors(weights, but_for=("rotary_emb.inv_freq", "lm_head.weight"))
    patcher = PretrainedTokens(parse(PretrainedTokensConfig, config.required_patcher()), tokenizer)
    return StoredModel(config, weights, (patcher, None))


def _optional(folder: Path, stem: str) -> dict[str, Any]:
    return read_json(file) if (file := folder / f"{stem}.json").exists() else {}


def _text(named: dict[str, Any], key: str) -> str:
    token = named.get(key) or ""
    return str(token["content"] if isinstance(token, dict) else token)


def _special_ids(
    folder: Path, description: dict[str, Any], named: dict[str, Any], tokenizer: vocabulary.Tokenizer
) -> dict[str, Any]:
    ends: list[int] = []
    for each in (_optional(folder, "generation_config").get("eos_token_id"), description.get("eos_token_id")):
        ends = ends or (each if isinstance(each, list) else [] if each is None else [each])
    # The tokenizer's is the one with which a chat template ends a turn.
    ends = [
        each
        for each in dict.fromkeys([tokenizer.token_to_id(_text(named, "eos_token")), *ends])
        if each is not None
    ]
    require(ends, f"{folder / 'config.json'}: eos_token_id is missing.")
    if (sample := tokenizer.encode("a")).special_tokens_mask[:1] == [1]:
        return {"begin": sample.ids[0], "ends": ends, "added_begin": sample.tokens[0]}
    begin = description.get("bos_token_id")
    return {"begin": ends[0] if begin is None else begin, "ends": ends}


def _chat_template(
    folder: Path, named: dict[str, Any], tokenizer: vocabulary.Tokenizer
) -> ChatTemplate | None:
    file = folder / "chat_template.jinja"
    jinja = file.read_text("utf-8") if file.exists() else named.get("chat_template")
    if isinstance(jinja, list):
        jinja = {each["name"]: each["template"] for each in jinja}.get("default")
    ends = (_text(named, key) for key in ("bos_token", "eos_token"))
    return ChatTemplate(jinja, tuple(vocabulary.specials(tokenizer)), *ends) if jinja else None
