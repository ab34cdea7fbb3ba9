"""The patching schemes that `blt patch` is asked to show."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from blt.batch import Batch
from blt.cli.model_keys import ModelKeys, training_data
from blt.composing import compose
from blt.data.building import StoreBuilder
from blt.data.config import DataConfig
from blt.data.rows import Grid, Mixture
from blt.data.store import ByteStore
from blt.formats.opening import open_model
from blt.inference.language_model import usable_device
from blt.patching.kinds import parse_patcher
from blt.reports.views import Scheme
from blt.training.materials import DataMaterials

_CONTEXT_WITHOUT_A_MODEL = 8192
_CALIBRATION_POSITIONS = 2**16


@dataclass(frozen=True, kw_only=True)
class SchemeConfig(ModelKeys):
    patcher: dict[str, Any] | None = None
    schemes: list[str]
    patch_size: float | None
    data: DataConfig
    cache_dir: Path


class Schemes:
    def __init__(self, config: SchemeConfig) -> None:
        self.config, self.device = config, usable_device(config.device)

    def all(self) -> list[Scheme]:
        config = self.config
        default = [] if config.patcher else ["model" if config.patch_size is None else "entropy"]
        schemes = [scheme for name in config.schemes or default for scheme in self._named(name)]
        if config.patcher:
            schemes.insert(
                0,
                self._configured(
                    config.patcher.get("rule", config.patcher["kind"]), self._sized(config.patcher)
                ),
            )
        return schemes

    def stores(self, model: str | None = None, context: int | None = None) -> list[ByteStore]:
        """The data that was named, or else what the model was trained on."""
        data, builder = self.config.data, StoreBuilder(self.config.cache_dir.expanduser(), context)
        if model and not (data.path or data.hub or data.sources):
            data = training_data(model) or data
        return [builder.whole(source) for source in data.named_sources().values()]

    @cached_property
    def model(self) -> str:
        return self.config.model_name()

    def _sized(self, values: dict[str, Any]) -> dict[str, Any]:
        return values if self.config.patch_size is None else values | {"patch_size": self.config.patch_size}

    def _named(self, name: str) -> list[Scheme]:
        """`model`, or a patcher's name with an optional stride, tokenizer or entropy model after a colon."""
        group, _, argument = name.partition(":")
        if group == "model":
            stored = open_model(argument or self.model, self.config.trust_code)
            if any(stored.config.patch_targets):
                return Scheme.all_of(name, self.config.load(argument or self.model))
            if (patcher := stored.load_patcher(self.device)) is None:
                return self._named(f"entropy:{argument}")
            if self.config.threshold is not None and patcher.thresholds_to_plot():
                patcher = patcher.with_threshold(self.config.threshold)
            return [Scheme(name, patcher, self.config.context or stored.config.context, self.device)]
        values = compose("patch", [f"patcher={group}"]).values["patcher"]
        if "threshold" in values:
            return [self._configured(name.removesuffix(":"), self._sized(values), argument)]
        if argument:
            values["tokenizer" if "tokenizer" in values else "patch_size"] = argument
        return [self._configured(name, values)]

    def _configured(self, name: str, values: dict[str, Any], entropy_model: str = "") -> Scheme:
        if values.get("threshold", 0) is None:
            values = values | {"threshold": self.config.threshold}
        config = parse_patcher(values)
        model = (entropy_model or self.model) if config.needs_entropy_model else None
        context = self.config.context or (
            open_model(model, self.config.trust_code).config.context if model else _CONTEXT_WITHOUT_A_MODEL
        )
        patcher = config.build(DataMaterials(self.stores, model, self.config.trust_code, math.inf)).to(
            self.device
        )
        if config.needs_sample:
            sample, entropy = self._sample(model, context).to(self.device), patcher.entropy_pass()
            patcher.fit(sample.with_entropies(entropy(sample)) if entropy else sample)
        return Scheme(name, patcher, context, self.device)

    def _sample(self, model: str | None, context: int) -> Batch:
        grids = [Grid(store, context, seed=0) for store in self.stores(model, context)]
        rows = min(max(_CALIBRATION_POSITIONS // context, 1), sum(grid.rows for grid in grids))
        return Mixture(grids, [1.0] * len(grids)).batch(range(rows))
