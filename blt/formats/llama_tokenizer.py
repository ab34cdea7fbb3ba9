"""A Llama's tokenizer, special tokens and chat template, from the files that transformers reads them from."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from blt import vocabulary
from blt.chat.messages import Message
from blt.chat.template import ChatTemplate, Rewriting, any_of
from blt.errors import BLTError, require
from blt.files import read_json

_DEFAULT_NAMES = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "pad_token", "unk_token"), "<|endoftext|>"),
}
_TOKEN_OPTIONS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ASKED, _SAID, _THANKED = "Hello", "Good day", "Thank you"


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
