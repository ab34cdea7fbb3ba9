"""A transformer over subword tokens, scored on the bytes of the original text."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from blt.batch import VOCAB_SIZE, Batch
from blt.errors import require, require_at_most, require_positive
from blt.models.byte_lm import ByteLM, ByteLMConfig
from blt.models.output import Output
from blt.nn.config import Activations
from blt.nn.transformer import stack_activations, stack_flops
from blt.text.chat import BYTE_TEMPLATE, ChatTemplate, plain_template
from blt.text.vocabulary import LARGEST, TRAINABLE, SpecialIds, obtain_tokenizer


@dataclass(frozen=True, kw_only=True)
class TokenLMConfig(ByteLMConfig):
    """`context` is in bytes, so that every model in a comparison sees the same rows."""

    kind: str = "token_lm"
    tokenizer: str = "bpe"  # bpe, wordpiece or unigram to train one; or a path or hub name
    vocab_size: int = 8192
    special_ids: SpecialIds | None = None  # Those of a pretrained model, whose ids are its tokenizer's alone.
    positions: int | None = None  # The tokens that a pretrained model can attend over.
    # JSON: what only transformers reads of a pretrained model's settings, by file.
    export_settings: str = "{}"

    needs_patches: ClassVar[bool] = True  # Its patcher is the tokenizer.
    builds_on_meta = is_causal = is_static = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "vocab_size", "positions")
        require_at_most(self, vocab_size=LARGEST)
        special = (self.special_ids.begin, *self.special_ids.ends) if self.special_ids else ()
        require(
            all(0 <= each < self.vocab_size for each in special), "a special token is not in the vocabulary"
        )

    @property
    def ids(self) -> int:
        """The byte ids come first, to spell out whatever the tokenizer cannot encode. Its own ids follow."""
        return self.vocab_size + (0 if self.special_ids else VOCAB_SIZE)

    @property
    def template_for_training(self) -> ChatTemplate:
        return self.chat_template or (
            plain_template(self.special_ids.added_begin) if self.special_ids else BYTE_TEMPLATE
        )

    @property
    def whole_tokens(self) -> int | None:
        return self.positions

    def with_context(self, context: int) -> Self:
        return replace(self, context=context, positions=None)

    def build(self) -> "TokenLM":
        return TokenLM(self)

    def flops_per_byte(self, patch_size: float = 1.0) -> float:
        return (stack_flops(self, self.context / patch_size) + 2 * self.width * self.ids) / patch_size

    def activation_bytes(self, patch_size: float, kept: Activations) -> float:
        return (kept.of_logits(self.ids) + stack_activations(self, kept)) / patch_size

    def resolved(self) -> Self:
        if self.tokenizer in TRAINABLE or self.special_ids:
            return self
        return replace(
            self, vocab_size=obtain_tokenizer(self.tokenizer, self.vocab_size, list).get_vocab_size()
        )

    def required_patcher(self) -> dict[str, Any]:
        pretrained = (
            {"kind": "pretrained_tokens", "special_ids": self.special_ids} if self.special_ids else {}
        )
        return {"kind": "tokens", "tokenizer": self.tokenizer, "vocab_size": self.vocab_size} | pretrained


class TokenLM(ByteLM):
    """`forward` takes a batch of tokens. A token's loss goes to its last byte, and the others get none."""

    config: TokenLMConfig
    can_share_prefixes = True

    def run(self, batch: Batch, with_states: bool = False) -> Output:
        if batch.tokens is None:
            return super().run(batch, with_states)
        output, layout, states = super().run(batch.tokens, with_states), batch.layout, {}
        if "bytes" in output.states and batch.token_ends is not None:
            # Its patches are its tokens, and a byte's state is that of the latest finished token.
            patches = output.states["bytes"][
                torch.searchsorted(batch.token_ends, layout.ends.nonzero()[:, 0])
            ]
            states = {"bytes": patches[layout.read], "patches": patches}
        return replace(output, losses=batch.by_byte(output.losses), layouts=(layout,), states=states)

    def losses_and_hits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        assert batch.tokens is not None
        losses, hits = super().losses_and_hits(batch.tokens)
        return batch.by_byte(losses), batch.by_byte((~hits).float()) == 0
