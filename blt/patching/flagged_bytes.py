"""A converted model's patcher. The teacher's tokenizer flags each byte that ends a token, or a patch of several."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Self

import numpy as np
import torch
from torch import Tensor

from blt.batch import BOS, BYTE_OFFSET, EOS, Batch, Segment, byte_ids
from blt.errors import require
from blt.models.converted.trie import BARE, ENDS_PATCH, ENDS_TOKEN, flags_of, trie_tensors
from blt.patching.base import Patcher, PatcherConfig, PatcherInputs
from blt.patching.tokens import (
    PretrainedTokens,
    PretrainedTokensConfig,
    Token,
    Tokenization,
    TokenizationConfig,
)
from blt.text import vocabulary
from blt.text.chat import MARK

_MOST_READINGS = 8


@dataclass(frozen=True, kw_only=True)
class FlaggedBytesConfig(PatcherConfig):
    kind: str = "flagged_bytes"
    tokenizer: str
    vocab_size: int
    special_ids: vocabulary.SpecialIds | None = None
    # Reached by joining the commonest pairs of tokens. By default a patch is a token.
    patch_size: float | None = None

    fits_buffers = True

    def __post_init__(self) -> None:
        require(self.max_length is None, "a converted model's patches cannot have a max_length")
        require(1 < (self.patch_size or 2) < math.inf, f"patch_size must be above 1, not {self.patch_size}")

    def build(self, inputs: PatcherInputs) -> "FlaggedBytes":
        return FlaggedBytes(self, inputs.tokenizer(self.tokenizer, self.vocab_size))

    def with_patch_size(self, patch_size: float | None) -> Self:
        return replace(self, patch_size=patch_size)

    @property
    def needs_sample(self) -> bool:
        return self.patch_size is not None

    @property
    def sample_scale(self) -> int:
        """A small sample's commonest pairs are rarer in the rest of the data."""
        return 16 if self.patch_size else 1

    @property
    def expected_patch_size(self) -> float:
        return self.patch_size or super().expected_patch_size


class FlaggedBytes(Patcher):
    """Its flags depend on later bytes. That is sound here, since the model predicts them too."""

    config: FlaggedBytesConfig
    teacher: Tokenization
    pairs: Tensor  # Of tokens that share a patch, each as first · LARGEST + second.
    spellings = [b""] * BYTE_OFFSET + [bytes([byte]) for byte in range(256)] * 3
    end_ids: tuple[int, ...] = (EOS,)
    id_bytes = 1

    def __init__(self, config: FlaggedBytesConfig, tokenizer: vocabulary.Tokenizer) -> None:
        super().__init__()
        name, size, special = config.tokenizer, config.vocab_size, config.special_ids
        # Not a submodule, so that the tokenizer is stored where any patcher's is.
        vars(self)["teacher"] = (
            PretrainedTokens(
                PretrainedTokensConfig(tokenizer=name, vocab_size=size, special_ids=special), tokenizer
            )
            if special
            else Tokenization(TokenizationConfig(tokenizer=name, vocab_size=size), tokenizer)
        )
        self.config = config
        self.register_buffer("tokenizer_json", vocabulary.as_tensor(tokenizer))
        self.register_buffer("pairs", torch.zeros(0, dtype=torch.int64))
        self._sorted = sorted(filter(None, self.teacher.spellings))
        self._longest = max(map(len, self._sorted))

    def trie_tensors(self) -> dict[str, Tensor]:
        teacher, spellings = self.teacher, list(self.teacher.spellings)
        for text, each in teacher.specials.items():
            spellings[each] = text
        preferred = {}
        for text in {a for a, b in pairwise(self._sorted) if a == b}:
            if len(tokens := teacher.tokens(text, starts_document=False)) == 1:
                preferred[text] = tokens[0][0]
        return trie_tensors(spellings, preferred, teacher.begin_id, teacher.end_ids)

    def token_vocabulary(self) -> "FlaggedBytes":
        return self

    def fit(self, sample: Batch) -> None:
        if (wanted := self.config.patch_size) is None:
            return
        segments = self.teacher.parts_of(sample)
        keys = np.concatenate([self._keys(part) for _, _, parts in segments for part in parts])
        patches = int(self(sample).sum())
        require(
            wanted > 0.98 * len(sample) / patches,
            f"patcher.patch_size={wanted:g} is below the teacher's tokens, "
            f"which average {len(sample) / patches:.2f} bytes here.",
        )
        pairs, counts = np.unique(keys[keys >= 0], return_counts=True)
        order = np.argsort(-counts, kind="stable")
        joins = np.cumsum([0, *counts[order]])
        count = np.abs(joins - (patches - len(sample) / wanted)).argmin()
        self.pairs = torch.from_numpy(np.sort(pairs[order[:count]])).to(self.pairs.device)

    def _keys(self, tokens: Sequence[Token]) -> np.ndarray:
        """For each token but the last, its pair with the next. A special token joins none, and gives -1."""
        ids = np.array([each if self.teacher.spellings[each] else -1 for each, _ in tokens], np.int64)
        return np.where(np.minimum(ids[:-1], ids[1:]) < 0, -1, ids[:-1] * vocabulary.LARGEST + ids[1:])

    def _symbols(self, first_input: int, data: bytes, parts: Sequence[Sequence[Token]]) -> np.ndarray:
        """The start, and a symbol for each byte. A tokenizer that adds a space before the text gives one more."""
        teacher, pairs = self.teacher, self.pairs.cpu().numpy()
        tokens, added = [*chain(*parts)], teacher.added_before(data) if first_input == BOS else 0
        flags, ends = (
            np.zeros(max(added, 0) + len(data), np.int64),
            np.cumsum([size for _, size in tokens], dtype=np.int64),
        )
        is_joined = np.concatenate(
            [[], *(np.append(np.isin(self._keys(each), pairs), False) for each in parts if each)]
        )
        # A token of no bytes is the first of two that stand for a byte which the vocabulary lacks.
        has_bytes = np.diff(ends + max(added, 0), prepend=0) > 0
        flags[ends[has_bytes] + max(added, 0) - 1] = np.where(is_joined, ENDS_TOKEN, ENDS_PATCH)[has_bytes]
        if added < 0:  # Bytes that the teacher does not read share the first token's patch.
            flags[-added - 1] = ENDS_TOKEN
        read = teacher.segments(first_input, [*(each for each, _ in tokens[:1]), teacher.end_ids[0]], data)
        start = BOS if read[0].ids[0] == teacher.begin_id else first_input + 256 * ENDS_PATCH
        return np.concatenate([[BARE if read[1:] else start], byte_ids(b" " * added + data) + 256 * flags])

    def inputs(self, first_input: int, data: bytes) -> list[int]:
        symbols: list[int] = self._symbols(
            first_input, data, [self.teacher.tokens(data, first_input == BOS)]
        ).tolist()
        return symbols

    def readings(self, first_input: int, data: bytes) -> list[list[int]]:
        """A text may end with a token, or within any that begins with its last bytes. A conversation ends with one."""
        whole = self.inputs(first_input, data)
        if not data or MARK in data:
            return [whole]
        found, space = self._endings(whole, first_input, data), b" " * (len(whole) - 1 - len(data))
        for size in range(min(len(data), self._longest - 1), 0, -1):
            head = data[:-size]
            tail = data[-size:] if head else space + data
            if (at := bisect_right(self._sorted, tail)) < len(self._sorted) and self._sorted[at].startswith(
                tail
            ):
                before = self.inputs(first_input, head) if head else whole[:1]
                found += [
                    [*each, *byte_ids(tail).tolist()] for each in self._endings(before, first_input, head)
                ]
        return found[:_MOST_READINGS]

    def _endings(self, symbols: list[int], first_input: int, data: bytes) -> list[list[int]]:
        """As they are, and with the last patch going on, if its last token can be the first of a pair."""
        if len(self.pairs) and data:
            last = self.teacher.tokens(data, first_input == BOS)[-1][0]
            if (self.pairs // vocabulary.LARGEST == last).any():
                return [symbols, [*symbols[:-1], symbols[-1] - 256 * (ENDS_PATCH - ENDS_TOKEN)]]
        return [symbols]

    def cut(self, batch: Batch) -> Tensor:
        return self.patch(batch).layout.ends

    def patch(self, batch: Batch) -> Batch:
        segments, places, ends, offset = [], [], [], 0
        for length, (first_input, data, parts) in zip(
            batch.segments.lengths, self.teacher.parts_of(batch), strict=True
        ):
            symbols = self._symbols(first_input, data, parts)
            segments.append(Segment(np.append(symbols, [EOS] * (length - len(data))).astype(np.int64)))
            added = len(symbols) - 1 - len(data)
            places.append(offset + np.maximum(np.arange(length + added) - added, 0))
            ends.append(flags_of(symbols[added:][:length]) == ENDS_PATCH)
            offset += length
        packed, own, device = (
            Batch.pack(segments),
            torch.from_numpy(np.concatenate(places)),
            batch.inputs.device,
        )
        # Where a reply ends within a conversation, the target is EOS and not the symbol that follows.
        packed.targets[batch.targets.cpu()[own] == EOS] = EOS
        packed = replace(packed, scored=batch.scored.cpu()[own], is_filler=batch.is_filler)
        return replace(
            replace(batch, closes_patches=False).with_patches(
                torch.from_numpy(np.concatenate(ends)).to(device)
            ),
            tokens=packed.with_patches(flags_of(packed.inputs) == ENDS_PATCH).to(device),
            token_ends=own.to(device),
        )
