"""A token model's tokenizer, in the place of a patcher: one that a run trains, or a pretrained model's."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, islice, pairwise

import numpy as np
import torch
from torch import Tensor

from blt.batch import BOS, BYTE_OFFSET, EOS, Batch, Segment, to_bytes
from blt.errors import require
from blt.patching.base import Patcher, PatcherConfig, PatcherInputs
from blt.text import vocabulary
from blt.text.chat import BARE_START, MARK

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

    def build(self, inputs: PatcherInputs) -> "Tokenization":
        return Tokenization(self, inputs.tokenizer(self.tokenizer, self.vocab_size))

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
    begin_id, id_bytes = BOS, 4
    end_ids: tuple[int, ...] = (EOS,)

    def __init__(self, config: TokenizationConfig, tokenizer: vocabulary.Tokenizer) -> None:
        super().__init__()
        require(
            tokenizer.get_vocab_size() <= config.vocab_size,
            f"model.vocab_size must be at least {tokenizer.get_vocab_size()} for this tokenizer.",
        )
        self.config, self.tokenizer = config, tokenizer
        self.register_buffer("tokenizer_json", vocabulary.as_tensor(tokenizer))
        self.specials: dict[bytes, int] = {}  # By how a text spells each.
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

    def readings(self, first_input: int, data: bytes) -> list[list[int]]:
        return [self.inputs(first_input, data)]

    def added_before(self, document: bytes) -> int:
        """How many more bytes its first token spells than it stands for."""
        return 0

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
        segments, all_sizes, end_ids, targets = (
            list[Segment](),
            list[int](),
            list[int](),
            batch.targets.cpu().numpy(),
        )
        for length, (first_input, data, parts) in zip(
            batch.segments.lengths, self.parts_of(batch), strict=True
        ):
            tokens = [*chain(*parts), *[(self.end_of(data), 1)] * (length - len(data))]
            segments += self.segments(first_input, [each for each, _ in tokens], data)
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

    def parts_of(self, batch: Batch) -> Iterator[tuple[int, bytes, list[list[Token]]]]:
        """For each segment: its first input, the bytes after that, and their tokens, apart where scoring begins or ends."""
        columns = [each.cpu().numpy() for each in (batch.inputs, batch.targets, batch.scored)]
        for start, stop in pairwise(np.cumsum([0, *batch.segments.lengths])):
            inputs, targets, scored = (each[start:stop] for each in columns)
            following = np.append(inputs[1:], targets[-1])[: len(inputs) - bool(targets[-1] == EOS)]
            data = (following - BYTE_OFFSET).astype(np.uint8).tobytes()
            is_text = (scored & (targets != EOS))[: len(data)]
            cuts = pairwise([0, *(np.diff(is_text).nonzero()[0] + 1).tolist(), len(data)])
            yield int(inputs[0]), data, [self.tokens(data[a:b], not a and inputs[0] == BOS) for a, b in cuts]


@dataclass(frozen=True, kw_only=True)
class PretrainedTokensConfig(TokenizationConfig):
    kind: str = "pretrained_tokens"
    special_ids: vocabulary.SpecialIds

    def build(self, inputs: PatcherInputs) -> "PretrainedTokens":
        return PretrainedTokens(self, inputs.tokenizer(self.tokenizer, self.vocab_size))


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
        if added := starts_document and self.added_before(data):
            (first, size), *rest = self.tokens(b" " + data if added > 0 else data[-added:], False)
            return [(first, size - added), *rest]
        tokens: list[Token] = []
        for index, part in enumerate(self._special.split(data)):
            tokens += [(self.specials[part], len(part))] if index % 2 else super().tokens(part, False)
        return tokens

    def added_before(self, document: bytes) -> int:
        if _starts_bare(document):
            return -len(BARE_START)
        return bool(self.adds_space and document and not self._special.match(document))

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
