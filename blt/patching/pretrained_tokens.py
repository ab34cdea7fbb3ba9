"""The tokenizer of a pretrained model, whose ids are the model's own. It has none to spare for bytes."""

import re
from dataclasses import dataclass

import numpy as np

from blt import vocabulary
from blt.batch import Segment, to_bytes
from blt.chat.template import BARE_START, MARK
from blt.errors import require
from blt.patching.base import Materials
from blt.patching.tokenization import Token, Tokenization, TokenizationConfig


@dataclass(frozen=True, kw_only=True)
class PretrainedTokensConfig(TokenizationConfig):
    kind: str = "pretrained_tokens"
    special_ids: vocabulary.SpecialIds

    def build(self, materials: Materials) -> "PretrainedTokens":
        return PretrainedTokens(self, materials.tokenizer(self.tokenizer, self.vocab_size))


class PretrainedTokens(Tokenization):
    leading_spellings = ()

    def __init__(self, config: PretrainedTokensConfig, tokenizer: vocabulary.Tokenizer) -> None:
        super().__init__(config, tokenizer)
        self.begin_id, self.end_ids = config.special_ids.begin, config.special_ids.ends
        self.turn_end = config.special_ids.turn_end
        bare = tokenizer.encode("a", add_special_tokens=False).ids
        self.adds_begin = bool(config.special_ids.added_begin)
        self.adds_space = b"".join(self.spellings[each] for each in bare) == b" a"  # As SentencePiece does.
        self.tokenizer = vocabulary.literal(tokenizer)
        self.specials = {MARK + name.encode(): each for name, each in vocabulary.specials(tokenizer).items()}
        names = b"|".join(map(re.escape, sorted(self.specials, key=len, reverse=True)))
        self._special = re.compile(b"(%b)" % (names or b"(?!)"))
        self._bytes = self._byte_codes()

    def _byte_codes(self) -> dict[int, list[Token]]:
        """A byte that has no token takes two, which no text gives: the first of a document, and another byte's."""
        known = {spelling[0]: each for each, spelling in enumerate(self.spellings) if len(spelling) == 1}
        require(len(known) >= 128, "The tokenizer can spell few bytes. Use a model with a byte-level one.")
        missing = zip(sorted({*range(256)} - known.keys()), known.values(), strict=False)
        codes = {byte: [(each, 1)] for byte, each in known.items()}
        return codes | {byte: [(self.begin_id, 0), (other, 1)] for byte, other in missing}

    def tokens(self, data: bytes, starts_document: bool) -> list[Token]:
        if starts_document and _starts_bare(data):
            (first, size), *rest = self.tokens(data.removeprefix(BARE_START), False)
            return [(first, size + len(BARE_START)), *rest]
        if starts_document and self.adds_space and data and not self._special.match(data):
            (first, size), *rest = self.tokens(b" " + data, False)
            return [(first, size - 1), *rest]
        tokens: list[Token] = []
        for index, part in enumerate(self._special.split(data)):
            tokens += [(self.specials[part], len(part))] if index % 2 else super().tokens(part, False)
        return tokens

    def exact_tokens(self, text: str) -> list[Token] | None:
        # A special token's name is plain text, unless it follows MARK. A copy of the tokenizer forgets this.
        if not self.tokenizer.encode_special_tokens:
            self.tokenizer.encode_special_tokens = True
        return super().exact_tokens(text)

    def spelt_out(self, text: str) -> list[Token]:
        """Only the characters that need it, since the model has never read text byte by byte."""
        lost = [each for each in set(text) if "\udc80" <= each <= "\udcff" or not self.exact_tokens(each)]
        parts = re.split(f"([{re.escape(''.join(lost))}]+)", text) if lost else ["", text]
        return [
            token
            for index, part in enumerate(parts)
            for token in (None if index % 2 else self.exact_tokens(part))
            or [each for byte in to_bytes(part) for each in self._bytes[byte]]
        ]

    def segments(self, first_input: int, ids: list[int], data: bytes) -> list[Segment]:
        """A model that reads no token before a text still needs one from which to predict the first."""
        if len(ids) == 1 or (self.adds_begin and self.spellings[ids[0]] and not _starts_bare(data)):
            return [Segment(np.array([self.begin_id, *ids]))]
        return [Segment(np.array([self.begin_id, ids[0]])), Segment(np.array(ids))]

    def end_of(self, data: bytes) -> int:
        is_conversation = _starts_bare(data) or self._special.match(data)
        return self.turn_end if self.turn_end is not None and is_conversation else self.end_ids[0]


def _starts_bare(data: bytes) -> bool:
    return data.startswith(BARE_START) and len(data) > len(BARE_START)
