"""Reads models of the Llama family in the layout of transformers: weights, tokenizer and chat template."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from einops import rearrange
from torch import Tensor, nn

from blt.config.schema import parse
from blt.errors import BLTError, require
from blt.formats.foreign_names import Settings, naming
from blt.formats.paths import locate
from blt.formats.transformers import stack_values
from blt.formats.weights import StoredModel, TensorFiles, Weights, refuse_extra_tensors
from blt.io.files import read_json
from blt.models.build import skeleton
from blt.models.token_lm import TokenLMConfig
from blt.nn.config import TransformerConfig
from blt.nn.transformer import Transformer
from blt.patching.tokens import PretrainedTokens, PretrainedTokensConfig
from blt.text import vocabulary
from blt.text.chat import ChatTemplate, Message, Rewriting, any_of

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
_DEFAULT_NAMES = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "pad_token", "unk_token"), "<|endoftext|>"),
}
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ASKED, _SAID, _THANKED = "Hello", "Good day", "Thank you"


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


def optional_json(folder: Path, stem: str) -> dict[str, Any]:
    return read_json(file) if (file := folder / f"{stem}.json").exists() else {}


class LlamaTokenizer:
    def __init__(self, folder: Path, description: dict[str, Any]) -> None:
        require(
            (folder / "tokenizer.json").exists(),
            f"{folder} has no tokenizer.json. Write one with transformers: AutoTokenizer, then save_pretrained.",
        )
        self.folder, self.description = folder, description
        own = optional_json(folder, "tokenizer_config")
        older = optional_json(folder, "special_tokens_map")
        self.settings = older | own if "added_tokens_decoder" in own else own | older
        self.tokenizer = vocabulary.obtain_tokenizer(str(folder), 0, list)
        kind = str(own.get("tokenizer_class")).removesuffix("Fast")
        extra = self.settings.get("extra_special_tokens")
        named = _DEFAULT_NAMES.get(kind, {}) | self.settings | (extra if isinstance(extra, dict) else {})
        self._add_tokens()
        self.names = {
            key: _text(token)
            for key, token in named.items()
            if key.endswith("_token") and isinstance(token, str | dict) and self._id(_text(token)) is not None
        }
        self._make_special([*self.names.values()])
        if (
            kind == "LlamaTokenizer"
            and description["model_type"] == "llama"
            and _spells_spaces(self.tokenizer)
        ):
            # transformers then goes by these two, and not by tokenizer.json.
            scheme = "always" if own.get("legacy") else "first"
            space_as(self.tokenizer, "never" if own.get("add_prefix_space") is False else scheme)

    def _id(self, name: str) -> int | None:
        found: int | None = self.tokenizer.token_to_id(name)
        return found

    def _add_tokens(self) -> None:
        """Those that only the settings list."""
        from tokenizers import AddedToken

        listed = {
            index: {"content": name} for name, index in optional_json(self.folder, "added_tokens").items()
        }
        listed |= {
            int(index): each for index, each in (self.settings.get("added_tokens_decoder") or {}).items()
        }
        known = self.tokenizer.get_added_tokens_decoder()
        for index, each in sorted(listed.items()):
            is_next = index == self.tokenizer.get_vocab_size()
            if index not in known and (is_next or self._id(each["content"]) == index):
                options = {key: each[key] for key in _TOKEN_OPTIONS if key in each}
                self.tokenizer.add_tokens([AddedToken(each["content"], **options)])

    def _make_special(self, names: list[str]) -> None:
        special = vocabulary.specials(self.tokenizer)
        self.tokenizer.add_special_tokens([each for each in dict.fromkeys(names) if each not in special])

    def template_and_ids(self) -> tuple[ChatTemplate | None, dict[str, Any]]:
        template, turn_end = self._template(), None
        if template:
            with suppress(BLTError):  # The model can still continue text, and a chat will give the error.
                template, turn_end = self._with_turns(template)
        listed: list[int] = []
        for settings in (optional_json(self.folder, "generation_config"), self.description):
            each = settings.get("eos_token_id")
            listed = listed or (each if isinstance(each, list) else [] if each is None else [each])
        found = dict.fromkeys([self._id(self.names.get("eos_token", "")), *listed, turn_end])
        ends = [each for each in found if each is not None]
        require(ends, f"{self.folder / 'config.json'}: eos_token_id is missing.")
        ids = {"ends": ends, "turn_end": None if turn_end == ends[0] else turn_end}
        if (sample := self.tokenizer.encode("a")).special_tokens_mask[:1] == [1]:
            return template, ids | {"begin": sample.ids[0], "added_begin": sample.tokens[0]}
        begin = self.description.get("bos_token_id")
        return template, ids | {"begin": ends[0] if begin is None else begin}

    def _template(self) -> ChatTemplate | None:
        file = self.folder / "chat_template.jinja"
        try:
            jinja = file.read_text("utf-8-sig") if file.exists() else self.settings.get("chat_template")
        except UnicodeError:
            raise BLTError(f"{file} is damaged, or is not in UTF-8.") from None
        if isinstance(jinja, list):
            jinja = {each["name"]: each["template"] for each in jinja}.get("default")
        others = dict(self.names)
        ends = others.pop("bos_token", ""), others.pop("eos_token", "")
        specials, rewriting = tuple(vocabulary.specials(self.tokenizer)), rewriting_of(self.tokenizer)
        return ChatTemplate(jinja, specials, *ends, tuple(others.items()), (), rewriting) if jinja else None

    def _with_turns(self, template: ChatTemplate) -> tuple[ChatTemplate, int | None]:
        """With the tokens that it frames turns with. The second is the id of the one that follows a reply."""
        turns = [Message("user", _ASKED), Message("assistant", _SAID), Message("user", _THANKED)]
        text = template.text(turns, False)
        with suppress(BLTError):  # Not every template takes one.
            text += template.text([Message("system", "Be brief"), *turns], False)
        added = tuple(each.content for each in self.tokenizer.get_added_tokens_decoder().values())
        framing = tuple(each for each in any_of(added).findall(text) if each.strip() and "think" not in each)
        markers = tuple(each for each in dict.fromkeys(framing) if each not in template.special_tokens)
        end = any_of(framing).search(text.partition(_SAID)[2].partition(_THANKED)[0])
        return replace(template, role_markers=markers), self._id(end[0]) if end else None


def _text(token: Any) -> str:
    return str(token.get("content") if isinstance(token, dict) else token)


def _spells_spaces(tokenizer: vocabulary.Tokenizer) -> bool:
    """As SentencePiece does."""
    return "▁" in "".join(tokenizer.encode("a b").tokens)


def space_as(tokenizer: vocabulary.Tokenizer, scheme: str) -> None:
    """Sets where a SentencePiece tokenizer adds a space."""
    from tokenizers import normalizers, pre_tokenizers

    tokenizer.normalizer = normalizers.Sequence([])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)


def rewriting_of(tokenizer: vocabulary.Tokenizer) -> Rewriting:
    steps: dict[Any, dict[str, Any]] = {}
    description = json.loads(tokenizer.to_str())
    json.loads(
        json.dumps([description["normalizer"], description["pre_tokenizer"]]),
        object_hook=lambda step: steps.setdefault(step.get("type"), step),
    )
    scheme: Any = steps.get("Metaspace", {}).get("prepend_scheme")
    scheme = "always" if steps.get("ByteLevel", {}).get("add_prefix_space") else scheme
    space: Any = (
        "always" if "Prepend" in steps else {"first": "start", "always": "missing"}.get(scheme, "never")
    )
    added = description["added_tokens"]
    return Rewriting(
        space,
        "NFC" if "NFC" in steps else "NFKC" if "NFKC" in steps else None,
        tuple(
            each["content"]
            for each in added
            if not each["special"]
            and (
                each["lstrip"]
                or each["rstrip"]
                or space == "missing"
                or (space == "always" and not each["normalized"])
            )
        ),
        *(tuple(each["content"] for each in added if each[side]) for side in ("lstrip", "rstrip")),
    )
