"""H-Net (arXiv:2507.07955): stages that each shorten the sequence, around a latent transformer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from blt.batch import VOCAB_SIZE, Batch, PatchLayout, Segments
from blt.compiling import between_graphs
from blt.models.base import Model
from blt.models.cache import Cache
from blt.models.hnet.cache import HNetCache
from blt.models.hnet.config import HNetSizes
from blt.models.hnet.parts import Chunks, Decoder, Encoder, Latent
from blt.models.output import Output, Term
from blt.nn.cache import CacheSize
from blt.nn.config import Activations
from blt.nn.hash_embedding import HashEmbedding
from blt.nn.kernels.by_patch import sum_by_patch
from blt.nn.layers import linear
from blt.nn.mixers.base import MixContext
from blt.nn.transformer import Transformer, stack_activations, stack_flops


@dataclass(frozen=True, kw_only=True)
class HNetConfig(HNetSizes):
    kind: str = "hnet"

    builds_on_meta = is_causal = is_static = True

    def build(self) -> "HNet":
        return HNet(self)

    @property
    def needs_patches(self) -> bool:  # type: ignore[override]
        return not self.has_router

    @property
    def stage(self) -> str:
        return "blt"

    def with_patcher(self, patch_size: float, is_learned: bool) -> Self:
        return replace(self, has_router=is_learned, target_patch_size=patch_size)

    def runs_per_byte(self, patch_size: float, inner_size: float | None = None) -> list[float]:
        """Of each stage, and last of the latent transformer."""
        second = [1 / patch_size / (inner_size or self.middle.patch_size)] if self.middle else []
        return [1.0, 1 / patch_size, *second]

    def flops_per_byte(self, patch_size: float, inner_size: float | None = None) -> float:
        *outer, innermost = self.runs_per_byte(patch_size, inner_size)
        flops = innermost * stack_flops(self.latent, self.context * innermost)
        for stage, runs, target in zip(self.stages, outer, self.patch_targets, strict=True):
            stacks = sum(stack_flops(each, self.context * runs) for each in (stage.encoder, stage.decoder))
            flops += runs * (stacks + 2 * stage.width**2 * (3 if target else 1))
        return flops + 2 * self.encoder.width * VOCAB_SIZE

    def activation_bytes(self, patch_size: float, kept: Activations) -> float:
        *outer, innermost = self.runs_per_byte(patch_size)
        size = kept.of_logits(VOCAB_SIZE) + innermost * stack_activations(self.latent, kept)
        for stage, runs in zip(self.stages, outer, strict=True):
            stacks = stack_activations(stage.encoder, kept) + stack_activations(stage.decoder, kept)
            size += runs * (stacks + 4 * 9 * stage.width)
        return size


class HNet(Model):
    config: HNetConfig
    layers_in_steps = ("embedding", "encoder", "latent", "decoder", "head")

    def __init__(self, config: HNetConfig) -> None:
        super().__init__(config)
        self.embedding = HashEmbedding(config.ngrams, VOCAB_SIZE, config.encoder.width)
        stages = zip(config.stages, config.widths[1:], config.patch_targets, strict=True)
        self.encoder = nn.ModuleList(Encoder(stage, inner, bool(target)) for stage, inner, target in stages)
        self.latent = Latent(config.latent)
        self.decoder = nn.ModuleList(map(Decoder, reversed(config.stages)))  # In their order of use.
        self.head = linear(config.encoder.width, VOCAB_SIZE)

    @property
    def stages(self) -> list[tuple[Encoder, Decoder]]:
        """From the bytes inwards."""
        return list(zip(self.encoder, reversed(self.decoder), strict=True))  # type: ignore[arg-type]

    def forward(self, batch: Batch) -> Output:
        logits, chunks, _ = self.through(batch, lambda _, segments: segments)
        return self._output(batch, logits, chunks)

    def through(
        self, batch: Batch, context_of: Callable[[Transformer, Segments], MixContext]
    ) -> tuple[Tensor, list[Chunks], list[Tensor]]:
        """The logits, and for each stage its chunks and the smoothed states that came back to it."""
        x, chunks, smoothed = self._within([], self.embedding.of(batch), batch, context_of)
        return self.head(x), chunks, smoothed

    def _within(
        self,
        outer: list[Chunks],
        x: Tensor,
        batch: Batch,
        context_of: Callable[[Transformer, Segments], MixContext],
    ) -> tuple[Tensor, list[Chunks], list[Tensor]]:
        """All that lies within the stages which made the `outer` chunks."""
        segments = outer[-1].layout.segments if outer else batch.segments
        if len(outer) == len(self.encoder):
            return self.latent(x, context_of(self.latent.transformer, segments)), outer, []
        encoder, decoder = self.stages[len(outer)]
        states = encoder(x, context_of(encoder.transformer, segments))
        chances = encoder.chances(states, segments)
        layout = batch.patches if batch.patches is not None and not outer else _routed(chances, outer, batch)
        chunks = Chunks(states, segments, layout, chances)
        inner = encoder.widened(states.index_select(0, chunks.last))
        inner, all_chunks, deeper = self._within([*outer, chunks], inner, batch, context_of)
        smoothed = chunks.smoothed(inner[:, : decoder.width])
        x = decoder(states, chunks.spread(smoothed), context_of(decoder.transformer, segments))
        return x, all_chunks, [smoothed, *deeper]

    @between_graphs
    def _output(self, batch: Batch, logits: Tensor, chunks: Sequence[Chunks]) -> Output:
        # Without the patch that a later stage makes of an earlier one's padding.
        layouts = [replace(each.layout, count=each.layout.count - depth) for depth, each in enumerate(chunks)]
        return Output(logits, self._ratio_terms(batch, chunks), tuple(layouts))

    def _ratio_terms(self, batch: Batch, all_chunks: Sequence[Chunks]) -> dict[str, Term]:
        """Each row has a loss of its own, which weighs as its targets do. So how a step is split changes nothing."""
        rows = batch.rows or Segments.of([len(batch)], batch.inputs.device)
        count, groups, terms = len(rows.lengths), rows.starts.cumsum(0) - 1, {}
        targets = sum_by_patch(batch.scored.float(), groups, count + 1)  # The last group is for padding.
        first, *rest = self.config.patch_targets
        sizes = first and (self.scheduled_patch_size or first), *rest
        for name, chunks, target in zip(("ratio", "inner_ratio"), all_chunks, sizes, strict=False):
            if target:
                total = (chunks.ratio_losses(target, groups, count + 1) * targets).sum()
                terms[name] = Term(total, weight=self.config.ratio_weight)
            groups = groups[chunks.last]
            groups[chunks.layout.count :] = count
        return terms

    def state_layers(self) -> dict[str, nn.Module]:
        patches = self.decoder[0] if self.config.middle else self.latent
        return {"encoder": self.encoder[0], "patches": patches, "bytes": self.decoder[-1]}

    def _depth_of(self, name: str) -> int:
        part, index, *_ = *name.split("."), ""
        if part in ("encoder", "decoder"):
            return int(index) if part == "encoder" else len(self.decoder) - 1 - int(index)
        return len(self.decoder) if part == "latent" else 0

    def rate_of(self, name: str) -> float:
        return self.config.rate_at(self._depth_of(name)) if self.config.rates_by_stage else 1.0

    def runs_per_byte(self, name: str, patch_size: float) -> float:
        return self.config.runs_per_byte(patch_size)[self._depth_of(name)]

    def new_cache(self, capacity: CacheSize) -> Cache:
        return HNetCache(self, capacity)


@between_graphs
def _routed(chances: Tensor | None, outer: Sequence[Chunks], batch: Batch) -> PatchLayout:
    assert chances is not None, "an H-Net with no router needs a patched batch"
    if not outer:
        return batch.with_patches(chances > 0.5).layout
    around = outer[-1].layout
    is_real = torch.arange(len(chances), device=chances.device) < around.count
    return PatchLayout.of((chances > 0.5) & is_real | around.segments.starts, around.segments)
