"""A transformer over subword tokens, scored on the bytes of the original text."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from torch import Tensor

from blt.batch import VOCAB_SIZE, Batch
from blt.errors import require_at_most, require_positive
from blt.models.base import Output
from blt.models.byte_lm import ByteLM, ByteLMConfig
from blt.nn.costs import Activations
from blt.nn.transformer import stack_activations, stack_flops
from blt.vocabulary import LARGEST, TRAINABLE, obtain_tokenizer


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
        require_at_most(self, vocab_size=LARGEST)

    @property
    def ids(self) -> int:
        """The byte ids come first, to spell out whatever the tokenizer cannot encode. Its own ids follow."""
        return VOCAB_SIZE + self.vocab_size

    def build(self) -> "TokenLM":
        return TokenLM(self)

    def flops_per_byte(self, patch_size: float = 1.0) -> float:
        return (stack_flops(self, self.context / patch_size) + 2 * self.width * self.ids) / patch_size

    def activation_bytes(self, patch_size: float, kept: Activations) -> float:
        return (kept.of_logits(self.ids) + stack_activations(self, kept)) / patch_size

    def resolved(self) -> Self:
        if self.tokenizer in TRAINABLE:
            return self
        return replace(
            self, vocab_size=obtain_tokenizer(self.tokenizer, self.vocab_size, list).get_vocab_size()
        )

    def required_patcher(self) -> dict[str, Any]:
        return {"kind": "tokens", "tokenizer": self.tokenizer, "vocab_size": self.vocab_size}


class TokenLM(ByteLM):
    """`forward` takes a batch of tokens. A token's loss goes to its last byte, and the others get none."""

    config: TokenLMConfig

    def run(self, batch: Batch, with_states: bool = False) -> Output:
        if batch.tokens is None:
            return super().run(batch, with_states)
        output = super().run(batch.tokens, with_states)
        # Its patches are its tokens, and a byte's state is that of the latest finished token.
        tokens = output.states.get("bytes")
        states = (
            {} if tokens is None else {"bytes": tokens[batch.layout.ends.cumsum(0) - 1], "patches": tokens}
        )
        return replace(
            output, losses=_spread(output.losses, batch, 0), layouts=(batch.layout,), states=states
        )

    def losses_and_hits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        assert batch.tokens is not None
        losses, hits = super().losses_and_hits(batch.tokens)
        return _spread(losses, batch, 0), _spread(hits, batch, True)


def _spread(values: Tensor, batch: Batch, elsewhere: float) -> Tensor:
    assert batch.token_ends is not None
    return values.new_full((len(batch),), elsewhere).index_copy(0, batch.token_ends, values)
