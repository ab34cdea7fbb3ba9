"""Patches from a subword vocabulary."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from blt.batch import BYTE_OFFSET, Batch
from blt.errors import require_at_most, require_positive
from blt.patching.base import Patcher, PatcherConfig, PatcherInputs
from blt.text import vocabulary


@dataclass(frozen=True, kw_only=True)
class SubwordConfig(PatcherConfig):
    kind: str = "subword"
    tokenizer: str = "bpe"  # bpe, wordpiece or unigram to train one; or a path or hub name
    vocab_size: int = 8192  # Of a tokenizer that is trained.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "vocab_size")
        require_at_most(self, vocab_size=vocabulary.LARGEST)

    def build(self, inputs: PatcherInputs) -> "SubwordPatcher":
        return SubwordPatcher(self, inputs.tokenizer(self.tokenizer, self.vocab_size))

    def unused_keys(self) -> dict[str, str]:
        return (
            {} if self.tokenizer in vocabulary.TRAINABLE else {"vocab_size": "the tokenizer brings its own"}
        )


class SubwordPatcher(Patcher):
    """Ends a patch once its bytes cannot grow into a longer vocabulary entry.

    The tokenizer's own boundaries depend on later bytes, so a model trained on them would read the future.
    """

    config: SubwordConfig
    forgets_finished_patches = True

    def __init__(self, config: SubwordConfig, tokenizer: vocabulary.Tokenizer) -> None:
        super().__init__()
        self.config, self.tokenizer = config, tokenizer
        self.register_buffer("tokenizer_json", vocabulary.as_tensor(tokenizer))
        # A trie of the entries' proper prefixes: (node, id) to node, with the root at 0.
        self.trie: dict[tuple[int, int], int] = {}
        entries = set(vocabulary.spellings(tokenizer).values())
        # The space that shows a word to be over goes to that word's patch, so the next begins without it.
        for entry in entries | {entry.removeprefix(b" ") for entry in entries}:
            node = 0
            for byte in entry[: config.max_length][:-1]:
                node = self.trie.setdefault((node, byte + BYTE_OFFSET), len(self.trie) + 1)

    def cut(self, batch: Batch) -> Tensor:
        trie, node, ends = self.trie, 0, []
        # No edge is labelled 0, so a segment's first position leads back to the root.
        for next_id in batch.inputs.masked_fill(batch.segments.starts, 0).tolist():
            node = trie.get((node, next_id), 0)
            ends.append(node == 0)
        return torch.tensor(ends, device=batch.inputs.device)

    def related_cuts(self, data: bytes) -> dict[str, list[bytes]]:
        return {"tokens": self.tokens(data)}

    def tokens(self, data: bytes) -> list[bytes]:
        """`data` cut where the tokenizer itself cuts. Whatever it skips joins the next token."""
        text = data.decode(errors="surrogateescape")
        stops = [0, *accumulate(len(character.encode(errors="surrogateescape")) for character in text)]
        valid = text.encode(errors="replace").decode()
        offsets = self.tokenizer.encode(valid, add_special_tokens=False).offsets
        cuts = sorted({0, len(data), *(stops[stop] for _, stop in offsets)})
        return [data[start:stop] for start, stop in pairwise(cuts)]
