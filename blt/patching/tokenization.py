"""The token baseline's tokenizer, in the place of a patcher."""

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from blt import vocabulary
from blt.batch import BYTE_OFFSET, EOS, VOCAB_SIZE, Batch, Segment, byte_ids, to_bytes
from blt.errors import require
from blt.patching.base import Materials, Patcher, PatcherConfig

log = logging.getLogger(__name__)

_INVALID_BYTES = re.compile("([\udc80-\udcff]+)")
_MOST_SPELT_OUT = 0.1


@dataclass(frozen=True, kw_only=True)
class TokenizationConfig(PatcherConfig):
    kind: str = "tokens"
    tokenizer: str
    vocab_size: int

    def build(self, materials: Materials) -> "Tokenization":
        tokenizer = materials.tokenizer(self.tokenizer, self.vocab_size)
        require(
            tokenizer.get_vocab_size() <= self.vocab_size,
            f"model.vocab_size must be at least {tokenizer.get_vocab_size()} for this tokenizer.",
        )
        return Tokenization(self, tokenizer)

    def check(self, patcher: Patcher, sample: Batch) -> None:
        assert isinstance(patcher, Tokenization)
        texts = (
            part[part >= BYTE_OFFSET] - BYTE_OFFSET for part in sample.inputs.split(sample.segments.lengths)
        )
        share = patcher.check_lossless(bytes(text.tolist()).decode(errors="ignore") for text in texts)
        log.info(f"{share:.1%} of a sample's lines cannot be tokenized exactly, and are spelt out in bytes.")


class Tokenization(Patcher):
    """Its boundaries depend on later bytes. That is sound here, since a token is predicted whole."""

    def __init__(self, config: TokenizationConfig, tokenizer: vocabulary.Tokenizer) -> None:
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        self.register_buffer("tokenizer_json", vocabulary.as_tensor(tokenizer))
        spellings = vocabulary.spellings(tokenizer)
        # By model id. Ids that stand for no bytes have an empty spelling.
        self.spellings = [b""] * BYTE_OFFSET + [bytes([byte]) for byte in range(256)]
        self.spellings += [spellings.get(index, b"") for index in range(config.vocab_size)]

    def encode(self, data: bytes) -> list[int]:
        """Loses nothing: invalid UTF-8, and text that would not come back as it was, is spelt out."""
        ids: list[int] = []
        for index, part in enumerate(_INVALID_BYTES.split(data.decode(errors="surrogateescape"))):
            tokens = None if index % 2 else self._exact_tokens(part)
            ids += tokens or byte_ids(to_bytes(part)).tolist()
        return ids

    def _exact_tokens(self, text: str) -> list[int] | None:
        ids = [VOCAB_SIZE + each for each in self.tokenizer.encode(text, add_special_tokens=False).ids]
        pieces = [self.spellings[each] for each in ids]
        return ids if all(pieces) and b"".join(pieces) == text.encode() else None

    def check_lossless(self, texts: Iterable[str]) -> float:
        """Returns the share of sample lines that must be spelt out, and refuses a large one."""
        lines = list(islice((line for text in texts for line in text.splitlines(keepends=True)), 2000))
        share = sum(self._exact_tokens(line) is None for line in lines) / max(len(lines), 1)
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
        lengths, segments, sizes = batch.segments.lengths, [], []
        columns = (tensor.cpu().split(lengths) for tensor in (batch.inputs, batch.targets, batch.scored))
        for inputs, targets, scored in zip(*columns, strict=True):
            data = bytes((targets[targets != EOS] - BYTE_OFFSET).tolist())
            # No token may straddle the point where scoring begins.
            unscored = int((~scored).sum())
            ids = (
                self.encode(data[:unscored])
                + self.encode(data[unscored:])
                + [EOS] * (len(targets) - len(data))
            )
            segments.append(Segment(np.array([int(inputs[0]), *ids])))
            sizes += [len(self.spellings[each]) or 1 for each in ids]
        device = batch.inputs.device
        token_ends = torch.tensor(list(accumulate(sizes)), device=device) - 1
        # A target is the next position's input.
        ends = torch.zeros_like(batch.scored).index_fill_(0, token_ends, True).roll(1)
        return replace(
            replace(batch, closes_patches=False).with_patches(ends),
            tokens=Batch.pack(segments).to(device),
            token_ends=token_ends,
        )
