"""Subword vocabularies from the `tokenizers` library, and their entries as bytes."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from blt.errors import BLTError, first_line

Tokenizer = Any  # tokenizers.Tokenizer, imported only when needed
TRAINABLE = ("bpe", "wordpiece", "unigram")
LARGEST = 2**24


@dataclass(frozen=True)
class SpecialIds:
    """Of a pretrained vocabulary."""

    begin: int
    ends: tuple[int, ...]  # Any of them ends a text. Training on text teaches the first.
    added_begin: str = ""  # Its name, if the tokenizer puts it before every text.
    turn_end: int | None = None  # What ends a reply in a conversation, if not the first of `ends`.


@cache
def byte_characters() -> list[str]:
    """The character that stands for each byte in a byte-level vocabulary."""
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    substitutes = iter(range(0x100, 0x200))
    return [chr(byte if byte in printable else next(substitutes)) for byte in range(256)]


def obtain_tokenizer(name: str, vocab_size: int, texts: Callable[[], Iterable[str]]) -> Tokenizer:
    """Train one if `name` is bpe, wordpiece or unigram; otherwise load it by path or hub name."""
    from tokenizers import Tokenizer

    if name in TRAINABLE:
        return _train(name, vocab_size, texts())
    path = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    repository, _, revision = name.partition("@")
    try:
        if path.exists():
            tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        else:
            tokenizer = Tokenizer.from_pretrained(repository, revision or "main")
    except Exception as error:  # The library raises nothing more specific.
        raise BLTError(
            f"Cannot load the tokenizer {str(path) if path.exists() else name!r}: {first_line(error)}\n"
            f"Give a tokenizer.json, a hub name, or one of {', '.join(TRAINABLE)} to train one."
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _train(algorithm: str, vocab_size: int, texts: Iterable[str]) -> Tokenizer:
    from tokenizers import Tokenizer, models, pre_tokenizers, trainers

    model, trainer, options = {
        "bpe": (models.BPE(), trainers.BpeTrainer, {}),
        "wordpiece": (models.WordPiece(), trainers.WordPieceTrainer, {"special_tokens": ["[UNK]"]}),
        "unigram": (models.Unigram(), trainers.UnigramTrainer, {}),
    }[algorithm]
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.train_from_iterator(
        texts,
        trainer(vocab_size=vocab_size, initial_alphabet=byte_characters(), show_progress=False, **options),
    )
    return tokenizer


def as_tensor(tokenizer: Tokenizer) -> Tensor:
    """So that a tokenizer can be saved among a model's weights."""
    return torch.frombuffer(bytearray(tokenizer.to_str().encode()), dtype=torch.uint8)


def from_tensor(stored: Tensor) -> Tokenizer:
    from tokenizers import Tokenizer

    return Tokenizer.from_str(stored.cpu().numpy().tobytes().decode())


def specials(tokenizer: Tokenizer) -> dict[str, int]:
    added = sorted(tokenizer.get_added_tokens_decoder().items())
    return {token.content: index for index, token in added if token.special}


def literal(tokenizer: Tokenizer) -> Tokenizer:
    """A copy that takes text as it is: it normalises nothing, and adds no space."""
    from tokenizers import Tokenizer

    def without_prefix(node: dict[str, Any]) -> dict[str, Any]:
        off = {"prepend_scheme": "never", "add_prefix_space": False}
        return node | {key: value for key, value in off.items() if key in node}

    description = json.loads(tokenizer.to_str())
    splitting = json.loads(json.dumps(description["pre_tokenizer"]), object_hook=without_prefix)
    normalizer = description["normalizer"] or {"normalizers": []}
    # Replace is how SentencePiece's vocabularies spell a space.
    kept = [each for each in normalizer.get("normalizers", [normalizer]) if each["type"] == "Replace"]
    changes = {"normalizer": {"type": "Sequence", "normalizers": kept}, "pre_tokenizer": splitting}
    return Tokenizer.from_str(json.dumps(description | changes))


def spellings(tokenizer: Tokenizer) -> dict[int, bytes]:
    """By id, the bytes that each entry stands for in running text. Special tokens are left out."""
    description = json.loads(tokenizer.to_str())
    byte_level = "ByteLevel" in json.dumps([description["pre_tokenizer"], description["decoder"]])
    continuation = description["model"].get("continuing_subword_prefix") or ""
    word_end = description["model"].get("end_of_word_suffix") or ""
    byte_of = {character: byte for byte, character in enumerate(byte_characters())}
    special = {token["id"] for token in description["added_tokens"] if token["special"]}

    def spelling(token: str) -> bytes:
        text = token if token == continuation else token.removeprefix(continuation).removesuffix(word_end)
        if byte_level and all(character in byte_of for character in text):
            return bytes(byte_of[character] for character in text)
        if fallback := re.fullmatch("<0x([0-9A-F]{2})>", text):
            return bytes.fromhex(fallback[1])
        # WordPiece marks the pieces that have no space before them, and SentencePiece those that have.
        return (" " * (bool(continuation) and text == token) + text.replace("▁", " ")).encode()

    return {index: spelling(token) for token, index in tokenizer.get_vocab().items() if index not in special}
