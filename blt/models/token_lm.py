"""A transformer over subword tokens, scored on the bytes of the original text."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from blt.batch import VOCAB_SIZE, Batch
from blt.errors import require_positive
from blt.models.byte_lm import ByteLM, ByteLMConfig
from blt.models.flops import transformer_flops


@dataclass(frozen=True, kw_only=True)
class TokenLMConfig(ByteLMConfig):
    """`context` is in bytes, so that every model in a comparison sees the same rows."""

    kind: str = "token_lm"
    tokenizer: str = "bpe"  # bpe, wordpiece or unigram to train one; or a path or hub name
    vocab_size: int = 8192

    needs_patches: ClassVar[bool] = True  # Its patcher is the tokenizer.

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "vocab_size")

    @property
    def ids(self) -> int:
        """The tokenizer's follow our own, which spell out whatever it cannot encode."""
        return VOCAB_SIZE + self.vocab_size

    def build(self) -> "TokenLM":
        return TokenLM(self, self.ids)

    def flops_per_byte(self, patch_size: float = 1.0) -> float:
        return (transformer_flops(self, self.context / patch_size) + 2 * self.width * self.ids) / patch_size


class TokenLM(ByteLM):
    """`forward` takes a batch of tokens. A token's loss goes to its last byte, and the others get none."""

    def losses(self, batch: Batch) -> Tensor:
        assert batch.tokens is not None
        return _spread(super().losses(batch.tokens), batch, 0)

    def losses_and_hits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        assert batch.tokens is not None
        losses, hits = super().losses_and_hits(batch.tokens)
        return _spread(losses, batch, 0), _spread(hits, batch, True)


def _spread(values: Tensor, batch: Batch, elsewhere: float) -> Tensor:
    assert batch.token_ends is not None
    return values.new_full((len(batch),), elsewhere).index_copy(0, batch.token_ends, values)
