"""Every kind of patcher, by the name that configs and model folders use. `custom` is a user's class."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from blt.batch import Batch
from blt.config.plugins import TARGET, Plugin, import_class
from blt.config.schema import parse_kind
from blt.errors import require
from blt.patching.base import EntropyHeadPatches, LearnedConfig, Patcher, PatcherConfig, PatcherInputs
from blt.patching.entropy import EntropyConfig, EntropyRule
from blt.patching.fixed import SpaceConfig, StridedConfig
from blt.patching.flagged_bytes import FlaggedBytesConfig
from blt.patching.subword import SubwordConfig
from blt.patching.tokens import PretrainedTokensConfig, TokenizationConfig

_SEGMENTS = 8
_PREFIXES = 64


@dataclass(frozen=True, kw_only=True)
class CustomConfig(PatcherConfig):
    target: str  # The dotted name of a Patcher subclass.
    options: dict[str, Any] = field(default_factory=dict)

    fits_buffers = True

    def build(self, inputs: PatcherInputs) -> Patcher:
        patcher = Plugin(self.target, self.options).build(Patcher)
        patcher.config = self
        if isinstance(patcher, EntropyRule):
            patcher.source = inputs.entropy_source().requires_grad_(False)
        return patcher.eval()

    def check(self, patcher: Patcher, sample: Batch) -> None:
        check_patcher(patcher, sample)

    @property
    def needs_entropy_model(self) -> bool:
        return issubclass(import_class(self.target, Patcher), EntropyRule)

    @property
    def needs_sample(self) -> bool:
        return import_class(self.target, Patcher).fit is not Patcher.fit


@torch.no_grad()
def check_patcher(patcher: Patcher, sample: Batch) -> None:
    """Refuse a patcher whose boundaries depend on later bytes, or on other segments."""
    name = type(patcher).__name__
    cuts = patcher.cut(sample)
    require(
        isinstance(cuts, Tensor) and cuts.dtype == torch.bool and cuts.shape == sample.inputs.shape,
        f"{name}.cut must return one boolean for each position.",
    )
    ends, offsets, rng = patcher(sample), sample.segments.offsets.tolist(), random.Random(0)

    def cuts_alike_alone(start: int, stop: int) -> bool:
        part = Batch.of_inputs([sample.inputs[start:stop].tolist()])
        part = part if sample.entropies is None else part.with_entropies(sample.entropies[start:stop])
        return patcher(part).equal(ends[start:stop])

    for first, last in pairwise(offsets[: _SEGMENTS + 1]):
        require(
            cuts_alike_alone(first, last),
            f"{name} cuts a segment differently when it stands alone: it reads other segments, or is random.",
        )
        for stop in rng.sample(range(first + 1, last + 1), min(_PREFIXES, last - first)):
            require(
                cuts_alike_alone(first, stop),
                f"{name} looks ahead: its boundaries in the first {stop - first} positions of a sample change "
                "with the bytes after them, so a model trained on it would read the future.",
            )
            require(
                not patcher.forgets_finished_patches
                or cuts_alike_alone(int(ends[:stop].nonzero()[-1]), last),
                f"{name} sets forgets_finished_patches, but reads bytes from before the latest patch end.",
            )


PATCHER_KINDS: dict[str, type[PatcherConfig]] = {
    config.kind: config
    for config in (
        EntropyConfig,
        StridedConfig,
        SpaceConfig,
        SubwordConfig,
        LearnedConfig,
        EntropyHeadPatches,
        TokenizationConfig,
        PretrainedTokensConfig,
        FlaggedBytesConfig,
        CustomConfig,
    )
}


def parse_patcher(values: object, key: str = "patcher") -> PatcherConfig:
    """Beside a `_target_`, all keys but `max_length` go to that class's constructor. Nothing is imported."""
    if isinstance(values, Mapping) and TARGET in values:
        plugin = Plugin.of(values)
        options = dict(plugin.options)
        require(options.pop("kind", "custom") == "custom", "patcher._target_ goes with patcher=custom.")
        values = {"max_length": options.pop("max_length", None)}
        values |= {"kind": "custom", "target": plugin.target, "options": options}
    return parse_kind(PATCHER_KINDS, values, key)
