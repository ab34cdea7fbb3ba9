"""A token model as a byte model. The teacher is the latent transformer, and its prediction is each byte's prior.

`forward` reads and predicts symbols (see trie.py). A text has one canonical sequence of them, so their loss is a true
code length, and an upper bound on that of the bytes alone.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from blt.batch import Batch, PatchLayout, Segments, on_host
from blt.compiling import between_graphs
from blt.errors import require, require_positive
from blt.models.base import Model, ModelConfig
from blt.models.cache import Cache
from blt.models.converted.cache import ConvertedCache, States
from blt.models.converted.parts import Decoder, Encoder, Projection, added_flops, plain_ids
from blt.models.converted.trie import (
    BARE,
    ENDS_PATCH,
    FLOOR,
    PRIOR_WIDTH,
    SYMBOLS,
    Trie,
    Walk,
    flags_of,
)
from blt.models.output import Output
from blt.models.token_lm import TokenLMConfig
from blt.nn.cache import CacheSize
from blt.nn.config import Activations, TransformerConfig
from blt.nn.hash_embedding import NgramConfig
from blt.nn.kernels.by_patch import max_by_patch
from blt.nn.mixers.base import MixContext
from blt.nn.shared_prefix import SharedPrefixes, share_prefixes
from blt.nn.transformer import Transformer, stack_activations, stack_flops
from blt.text.chat import ChatTemplate

_SUMS_AT_ONCE = 2**23  # Patches times the vocabulary.
_STORED_STEP = -math.log(FLOOR) / 255  # In nats: a stored prior has one byte for each probability.
_MOST_BYTES_A_PATCH = 16  # On average, in a text that is read whole. It bounds the cache.
_PROJECTION_RATE = 0.1  # It adds to a teacher's embeddings, which are small.


@dataclass(frozen=True, kw_only=True)
class ConvertedConfig(ModelConfig):
    kind: str = "converted"
    latent: TokenLMConfig  # The teacher.
    encoder: TransformerConfig
    decoder: TransformerConfig
    ngrams: NgramConfig
    trie_nodes: int
    positions: int | None = None  # The teacher's: so many patches are read whole, whatever `context` says.

    needs_patches: ClassVar[bool] = True
    builds_on_meta = is_causal = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "trie_nodes", "positions")
        require(
            self.decoder.width == self.encoder.width,
            f"decoder.width ({self.decoder.width}) must equal encoder.width ({self.encoder.width})",
        )

    def build(self) -> "Converted":
        return Converted(self)

    @property
    def is_static(self) -> bool:  # type: ignore[override]
        """A teacher's own hash tables read tokens, which are not known before the pass."""
        return not self.latent.ngrams.tables

    @property
    def ids(self) -> int:
        return SYMBOLS

    @property
    def stage(self) -> str:
        return "blt"

    @property
    def whole_tokens(self) -> int | None:
        return self.positions

    def tokens_in(self, ids: Sequence[int]) -> int:
        return max(int((flags_of(np.array(ids)) == ENDS_PATCH).sum()), -(-len(ids) // _MOST_BYTES_A_PATCH))

    @property
    def most_ids(self) -> int:
        return max(self.context, (self.positions or 0) * _MOST_BYTES_A_PATCH)

    @property
    def template_for_training(self) -> ChatTemplate:
        return self.chat_template or self.latent.template_for_training

    def with_context(self, context: int) -> Self:
        return replace(self, context=context, positions=None)

    def required_patcher(self) -> dict[str, Any]:
        return self.latent.required_patcher() | {"kind": "flagged_bytes"}

    def embedded(self, batch: Batch) -> Batch:
        return (batch.tokens or batch).with_inputs(plain_ids)

    def frozen_flops_per_byte(self, patch_size: float) -> float:
        teacher = replace(self.latent, context=self.context).flops_per_byte(patch_size)
        return teacher + 2 * self.encoder.width * self.latent.width / patch_size

    def flops_per_byte(self, patch_size: float) -> float:
        stacks = stack_flops(self.encoder, self.context) + stack_flops(self.decoder, self.context)
        from_latent = 2 * self.latent.width * self.decoder.width / patch_size
        return self.frozen_flops_per_byte(patch_size) + from_latent + stacks + added_flops(self.decoder)

    def activation_bytes(self, patch_size: float, kept: Activations) -> float:
        stacks = stack_activations(self.encoder, kept) + stack_activations(self.decoder, kept)
        return 3 * kept.of_logits(SYMBOLS) + stacks + stack_activations(self.latent, kept) / patch_size


class Converted(Model):
    config: ConvertedConfig
    can_share_prefixes = True
    layers_in_steps = ("projection", "latent", "trie", "encoder", "decoder")

    def __init__(self, config: ConvertedConfig) -> None:
        super().__init__(config)
        teacher = config.latent
        # These two come first: no gradient passes through them unless one of them trains.
        self.projection = Projection(config.encoder.width, teacher.width, zero=True)
        self.latent = teacher.build()
        self.trie = Trie(
            config.trie_nodes, teacher.ids, len(teacher.special_ids.ends) if teacher.special_ids else 1
        )
        self.encoder = Encoder(config.encoder, config.ngrams)
        self.decoder = Decoder(config.decoder, teacher.width)

    def forward(self, batch: Batch) -> Output:
        if batch.patches is None:
            batch = batch.with_patches(flags_of(batch.inputs) == ENDS_PATCH)
        states = self.through(batch, lambda _, segments: segments)
        if batch.stored:
            prior = (batch.stored["prior"] * -_STORED_STEP).exp()
        else:
            prior = self._prior(batch, states.latent, states.walk)
        named = {"encoder": states.encoded, "patches": states.latent, "bytes": states.decoded}
        return Output(self.decoder(states.decoded, prior), layouts=(batch.layout,), states=named)

    def through(self, batch: Batch, context_of: Callable[[Transformer, Segments], MixContext]) -> States:
        """All but the prior and the logits, which a prefill does not need."""
        encoder, decoder, layout = self.encoder, self.decoder, batch.layout
        embedded = encoder.embedding.of(self.config.embedded(batch))
        encoded = encoder(embedded, batch.inputs, context_of(encoder.transformer, batch.segments))
        walk = self.trie.walk(batch.inputs, batch.segments.starts)
        last = _last_positions(layout)
        if batch.stored:
            latent = batch.stored["states"].view(torch.float8_e4m3fn).to(encoded.dtype)
        else:
            added = self.projection(encoded.index_select(0, last))
            added = added if self._projection_trains else added.detach()
            latent = self._latent(batch, walk.tokens[last], added, context_of)
        x = encoded + decoder.from_latent(latent).index_select(0, layout.read)
        return States(
            encoded,
            walk,
            walk.tokens[last],
            latent,
            decoder.transformer(x, context_of(decoder.transformer, batch.segments)),
        )

    def _latent(
        self,
        batch: Batch,
        tokens: Tensor,
        added: Tensor,
        context_of: Callable[[Transformer, Segments], MixContext],
    ) -> Tensor:
        """[slots, width]: the teacher's states. It reads each patch's last token, and what the encoder adds to that."""
        segments = _teacher_segments(batch)
        if batch.scored_only and self.latent.shares_prefixes:
            segments = _shared(batch, segments)
        if isinstance(segments, SharedPrefixes):
            tokens, added = tokens[segments.kept], added[segments.kept]
        embedded = self.latent.embed(Batch(tokens, tokens, tokens < 0, segments, is_filler=batch.is_filler))
        states = self.latent.norm(
            self.latent.transformer(embedded + added, context_of(self.latent.transformer, segments))
        )
        return states[segments.sources] if isinstance(segments, SharedPrefixes) else states

    @between_graphs
    def _prior(self, batch: Batch, states: Tensor, walk: Walk) -> Tensor:
        if not batch.scored_only:
            on_the_host = (flags_of(on_host(batch.inputs)) == ENDS_PATCH).cumsum(0) - 1
            return self._prior_in_parts(states, batch.layout.read, on_the_host, walk)
        wanted = batch.scored.nonzero()[:, 0]
        slots, read = batch.layout.read[wanted].unique(return_inverse=True)
        prior = torch.full((len(batch), PRIOR_WIDTH), FLOOR, device=states.device)
        if len(wanted):
            prior[wanted] = self._prior_in_parts(
                states[slots], read, read.cpu(), Walk(*(each[wanted] for each in walk))
            )
        return prior

    def _prior_in_parts(self, states: Tensor, read: Tensor, on_the_host: Tensor, walk: Walk) -> Tensor:
        """The sums of all patches at once would take gigabytes, so a backward pass works them out again."""

        def prior(states: Tensor, read: Tensor, *walk: Tensor) -> Tensor:
            found: Tensor = self.trie.prior(self.trie.sums(self.latent.head(states)), read, Walk(*walk))
            return found

        size, count = max(_SUMS_AT_ONCE // self.config.latent.ids, 1), int(on_the_host[-1]) + 1
        firsts, parts = torch.arange(0, count + size, size), []
        for first, (start, stop) in zip(
            firsts.tolist(), pairwise(torch.searchsorted(on_the_host, firsts).tolist()), strict=False
        ):
            inputs = (
                states[first : min(first + size, count)],
                read[start:stop] - first,
                *(each[start:stop] for each in walk),
            )
            parts.append(
                checkpoint(prior, *inputs, use_reentrant=False) if states.requires_grad else prior(*inputs)
            )
        return torch.cat(parts)

    @property
    def _projection_trains(self) -> bool:
        return any(weight.requires_grad for weight in self.projection.parameters())

    def frozen_part(self) -> nn.Module | None:
        is_frozen = not (
            self._projection_trains or any(each.requires_grad for each in self.latent.parameters())
        )
        return self.latent if is_frozen and not self.projection.linear.weight.any() else None

    def frozen_outputs(self, batch: Batch) -> Mapping[str, Tensor]:
        assert batch.tokens is not None
        layout = (batch := batch.tokens).layout
        walk = self.trie.walk(batch.inputs, batch.segments.starts)
        tokens = walk.tokens[_last_positions(layout)]
        states = self._latent(batch, tokens, tokens.new_zeros(1, 1), lambda _, segments: segments)
        steps = (self._prior(batch, states, walk).log() / -_STORED_STEP).round().clamp(0, 255)
        in_8_bits = states[: layout.count].clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
        return {"prior": steps.to(torch.uint8), "states": in_8_bits}

    def run(self, batch: Batch, with_states: bool = False) -> Output:
        """A batch of bytes has its symbols as `tokens`. Each symbol's loss goes to its byte."""
        if batch.tokens is None:
            return super().run(batch, with_states)
        assert batch.token_ends is not None
        output, states = super().run(replace(batch.tokens, stored=batch.stored), with_states), {}
        if with_states:
            # A tokenizer may have added a space before the text, which is then a symbol with no byte.
            own = (
                torch.searchsorted(batch.token_ends, torch.arange(len(batch), device=self.device), right=True)
                - 1
            )
            slots = batch.tokens.layout.read[own[_last_positions(batch.layout)]]
            states = {
                name: value[slots if name == "patches" else own] for name, value in output.states.items()
            }
        return replace(output, losses=batch.by_byte(output.losses), layouts=(batch.layout,), states=states)

    def losses_and_hits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        symbols = replace(batch.tokens or batch, scored_only=True)
        output = self.run(symbols)
        hits = output.logits.argmax(-1) == symbols.targets
        if batch.tokens is None:
            return output.losses, hits
        return batch.by_byte(output.losses), batch.by_byte((~hits).float()) == 0

    @property
    def state_width(self) -> int:
        return self.config.decoder.width

    def rate_of(self, name: str) -> float:
        return _PROJECTION_RATE if name.startswith("projection.") else 1.0

    def runs_per_byte(self, name: str, patch_size: float) -> float:
        return 1 / patch_size if name.startswith(("latent.", "projection.", "decoder.from_latent.")) else 1

    def new_cache(self, capacity: CacheSize) -> Cache:
        return ConvertedCache(self, capacity)


def _last_positions(layout: PatchLayout) -> Tensor:
    return max_by_patch(torch.arange(layout.own.shape[0], device=layout.own.device), layout.own, layout.slots)


@between_graphs
def _teacher_segments(batch: Batch) -> Segments:
    """Over the slots. After a bare start, the first is a segment of its own."""
    starts = [*accumulate(batch.segments.lengths[:-1], initial=0)]
    is_bare = [*(on_host(batch.inputs)[starts] == BARE).tolist(), False]
    split = (
        (1, size - 1) if bare else (size,)
        for size, bare in zip(batch.layout.segments.lengths, is_bare, strict=True)
    )
    return Segments.of([size for sizes in split for size in sizes if size], batch.inputs.device)


def _shared(batch: Batch, segments: Segments) -> Segments:
    """Two patches are the same to the teacher if their symbols are, and all before them."""
    layout, known = batch.layout, dict[tuple[int, ...], int]()
    patches = defaultdict[int, list[int]](list)
    for slot, symbol in zip(layout.own.tolist(), batch.inputs.tolist(), strict=True):
        patches[slot].append(symbol)
    numbers = [known.setdefault(tuple(patches[slot]), len(known)) for slot in range(layout.count)]
    keys = batch.inputs.new_tensor(numbers + [-1] * (layout.slots - layout.count))
    return share_prefixes(Batch(keys, keys, keys < 0, segments))[0].segments
