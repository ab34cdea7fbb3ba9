"""The token baseline's tokenizer, in the place of a patcher."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice, pairwise

import numpy as np
import torch
from torch import Tensor

from blt import vocabulary
from blt.batch import BOS, BYTE_OFFSET, EOS, Batch, Segment, to_bytes
from blt.errors import require
from blt.patching.base import Materials, Patcher, PatcherConfig

log = logging.getLogger(__name__)

_INVALID_BYTES = re.compile("([\udc80-\udcff]+)")
_MOST_SPELT_OUT = 0.1

# An id, and how many of the text's bytes it stands for.
Token = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class TokenizationConfig(PatcherConfig):
    kind: str = "tokens"
    tokenizer: str
    vocab_size: int

    def build(self, materials: Materials) -> "Tokenization":
        return Tokenization(self, materials.tokenizer(self.tokenizer, self.vocab_size))

    def check(self, patcher: Patcher, sample: Batch) -> None:
        assert isinstance(patcher, Tokenization)
        texts = (
            part[part >= BYTE_OFFSET] - BYTE_OFFSET for part in sample.inputs.split(sample.segments.lengths)
        )
        share = patcher.check_lossless(bytes(text.tolist()).decode(errors="ignore") for text in texts)
        log.info(f"{share:.1%} of a sample's lines cannot be tokenized exactly, and are spelt out in bytes.")


class Tokenization(Patcher):
    """Its boundaries depend on later bytes. That is sound here, since a token is predicted whole."""

    # The ids of a byte model come first, to spell out whatever the tokenizer cannot encode.
    leading_spellings: tuple[bytes, ...] = (*[b""] * BYTE_OFFSET, *(bytes([byte]) for byte in range(256)))
    end_ids: tuple[int, ...] = (EOS,)

    def __init__(self, config: TokenizationConfig, tokenizer: vocabulary.Tokenizer) -> None:
        super().__init__()
        require(
            tokenizer.get_vocab_size() <= config.vocab_size,
            f"model.vocab_size must be at least {tokenizer.get_vocab_size()} for this tokenizer.",
        )
        self.config, self.tokenizer = config, tokenizer
        self.register_buffer("tokenizer_json", vocabulary.as_tensor(tokenizer))
        own = vocabulary.spellings(tokenizer)
        # By model id. Ids that stand for no bytes have an empty spelling.
        self.spellings = [*self.leading_spellings, *(own.get(each, b"") for each in range(config.vocab_size))]

    def encode(self, data: bytes) -> list[int]:
        return [each for each, _ in self.tokens(data, starts_document=False)]

    def tokens(self, data: bytes, starts_document: bool) -> list[Token]:
        """Loses nothing: invalid UTF-8, and text that would not come back as it was, is spelt out."""
        parts = _INVALID_BYTES.split(data.decode(errors="surrogateescape"))
        return [
            token
            for index, part in enumerate(parts)
            for token in (None if index % 2 else self.exact_tokens(part)) or self.spelt_out(part)
        ]

    def exact_tokens(self, text: str) -> list[Token] | None:
        first = len(self.leading_spellings)
        ids = [first + each for each in self.tokenizer.encode(text, add_special_tokens=False).ids]
        pieces = [self.spellings[each] for each in ids]
        is_exact = all(pieces) and b"".join(pieces) == text.encode()
        return list(zip(ids, map(len, pieces), strict=True)) if is_exact else None

    def spelt_out(self, text: str) -> list[Token]:
        return [(byte + BYTE_OFFSET, 1) for byte in to_bytes(text)]

    def segments(self, first_input: int, ids: list[int], data: bytes) -> list[Segment]:
        """Their targets, end to end, are the `ids` of `data`. `first_input` is BOS, or the byte before a window."""
        return [Segment(np.array([first_input, *ids]))]

    def end_of(self, data: bytes) -> int:
        """The id that ends this text, or each reply in it."""
        return self.end_ids[0]

    def inputs(self, first_input: int, data: bytes) -> list[int]:
        ids = [each for each, _ in self.tokens(data, first_input == BOS)]
        return list(self.segments(first_input, [*ids, self.end_ids[0]], data)[-1].ids[:-1].tolist())

    def check_lossless(self, texts: Iterable[str]) -> float:
        """Returns the share of sample lines that must be spelt out, and refuses a large one."""
        lines = list(islice((line for text in texts for line in text.splitlines(keepends=True)), 2000))
        share = sum(self.exact_tokens(line) is None for line in lines) / max(len(lines), 1)
        require(
            share <= _MOST_SPELT_OUT,
            f"The tokenizer loses or changes bytes in {share:.0%} of the lines of a sample, so its bits per "
            "byte would not be comparable. Use a byte-level one.",
        )
        return share

    def token_vocabulary(self) -> "Tokenization":
        return self

    def cut(self, batch: Batch) -> Tensor:
        return self.patch(batch).layout.ends

    def patch(self, batch: Batch) -> Batch:
        inputs, targets, scored = (each.cpu().numpy() for each in (batch.inputs, batch.targets, batch.scored))
        segments, all_sizes, end_ids = list[Segment](), list[int](), list[int]()
        for start, stop in pairwise(np.cumsum([0, *batch.segments.lengths])):
            own = slice(start, stop)
            data, tokens = self._tokens_of_segment(inputs[own], targets[own], scored[own])
            segments += self.segments(int(inputs[start]), [each for each, _ in tokens], data)
            end_ids += [self.end_of(data)] * len(tokens)
            all_sizes += [size for _, size in tokens]
        sizes, device = np.array(all_sizes), batch.inputs.device
        firsts, packed = sizes.cumsum() - sizes, Batch.pack(segments)
        # Where a reply ends within a conversation, the target is EOS and not the token that follows.
        is_end = targets[firsts] == EOS
        packed.targets[torch.from_numpy(is_end)] = torch.from_numpy(np.array(end_ids)[is_end])
        token_ends = np.where(is_end, firsts, firsts + np.maximum(sizes - 1, 0))
        # A target is the next position's input, so a patch ends where a token's targets begin.
        ends = torch.zeros_like(batch.scored).index_fill_(0, torch.from_numpy(firsts).to(device), True)
        return replace(
            replace(batch, closes_patches=False).with_patches(ends),
            tokens=replace(packed, is_filler=batch.is_filler).to(device),
            token_ends=torch.from_numpy(token_ends).to(device),
        )

    def _tokens_of_segment(
        self, inputs: np.ndarray, targets: np.ndarray, scored: np.ndarray
    ) -> tuple[bytes, list[Token]]:
        has_end = bool(targets[-1] == EOS)
        following = np.append(inputs[1:], targets[-1])[: len(inputs) - has_end]
        data = (following - BYTE_OFFSET).astype(np.uint8).tobytes()
        # No token may straddle a point where scoring begins or ends.
        is_text = (scored & (targets != EOS))[: len(data)]
        cuts = [0, *(np.diff(is_text).nonzero()[0] + 1).tolist(), len(data)]
        parts = (self.tokens(data[a:b], not a and inputs[0] == BOS) for a, b in pairwise(cuts))
        return data, [token for part in parts for token in part] + [(self.end_of(data), 1)] * has_end
