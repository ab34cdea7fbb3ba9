"""The patching schemes that `blt patch` is asked to show."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from blt.batch import Batch
from blt.cli.checkpoint import CheckpointConfig, training_data
from blt.cli.composing import compose
from blt.cli.stages import patcher_values
from blt.data.building import StoreBuilder
from blt.data.config import DataConfig
from blt.data.rows import Grid, Mixture
from blt.data.store import ByteStore
from blt.formats.opening import open_model
from blt.inference.language_model import usable_device
from blt.patching.base import Patcher
from blt.patching.calibration import calibrate
from blt.patching.entropy import EntropyConfig, EntropyPatcher
from blt.patching.kinds import PATCHER_KINDS, from_config_alone
from blt.patching.subword import SubwordConfig, SubwordPatcher
from blt.patching.vocabulary import obtain_tokenizer
from blt.reports.views import Scheme
from blt.schema import parse_kind
from blt.training.corpora import training_texts
from blt.training.patch_setup import load_entropy_source

_CONTEXT_WITHOUT_A_MODEL = 8192
_CALIBRATION_POSITIONS = 2**16


@dataclass(frozen=True, kw_only=True)
class SchemeConfig(CheckpointConfig):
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
        schemes = [self._named(name) for name in config.schemes or default]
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

    def _named(self, name: str) -> Scheme:
        """`model`, or a patcher's name with an optional stride, tokenizer or entropy model after a colon."""
        group, _, argument = name.partition(":")
        if group == "model":
            stored = open_model(argument or self.model, self.config.trust_code)
            if (patcher := stored.load_patcher(self.device)) is None:
                return self._named(f"entropy:{argument}")
            if self.config.threshold is not None and isinstance(patcher, EntropyPatcher):
                patcher = patcher.with_threshold(self.config.threshold)
            return Scheme(name, patcher, stored.config.context, self.device)
        values = compose("patch", [f"patcher={group}"])["patcher"]
        if values["kind"] == "entropy":
            return self._configured(name.removesuffix(":"), self._sized(values), argument)
        if argument:
            values["tokenizer" if values["kind"] == "subword" else "patch_size"] = argument
        return self._configured(name, values)

    def _configured(self, name: str, values: dict[str, Any], entropy_model: str = "") -> Scheme:
        config = parse_kind(PATCHER_KINDS, patcher_values(values), "patcher")
        patcher: Patcher
        if isinstance(config, EntropyConfig):
            return self._by_entropy(name, config, entropy_model or self.model)
        if isinstance(config, SubwordConfig):
            tokenizer = obtain_tokenizer(
                config.tokenizer, config.vocab_size, lambda: training_texts(self.stores())
            )
            patcher = SubwordPatcher(config, tokenizer)
        else:
            patcher = from_config_alone(config)
        return Scheme(name, patcher.to(self.device), _CONTEXT_WITHOUT_A_MODEL, self.device)

    def _by_entropy(self, name: str, config: EntropyConfig, model: str) -> Scheme:
        context = open_model(model, self.config.trust_code).config.context
        if config.threshold is None and self.config.threshold is not None:
            config = replace(config, threshold=self.config.threshold)
        patcher = EntropyPatcher(config, load_entropy_source(model, self.config.trust_code)).to(self.device)
        if config.threshold is None:
            patcher = calibrate(patcher, self._sample(model, context).to(self.device), tolerance=math.inf)
        return Scheme(name, patcher, context, self.device)

    def _sample(self, model: str, context: int) -> Batch:
        grids = [Grid(store, context, seed=0) for store in self.stores(model, context)]
        rows = min(max(_CALIBRATION_POSITIONS // context, 1), sum(grid.rows for grid in grids))
        return Mixture(grids, [1.0] * len(grids)).batch(range(rows))
