"""`blt.train` and `blt.build`: the command's keys, from Python."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from blt.composing import compose
from blt.console import set_up_logging
from blt.distributed import launch
from blt.distributed.sharding import assign
from blt.inference.language_model import LanguageModel
from blt.models.construction import initialised, is_built_in
from blt.patching.base import Patcher
from blt.patching.entropy_pass import EntropySource, entropy_source
from blt.training.config import Additions, RunConfig
from blt.training.construction import CPU, new_model, starting_weights
from blt.training.corpora import build_corpora, mixture_of
from blt.training.materials import DataMaterials
from blt.training.patch_setup import PatchedData, fit_patcher, new_patcher
from blt.training.phases import phases_of
from blt.training.pipeline import run_phases
from blt.training.runs import Run
from blt.training.stage_one import find_entropy_model, needs_entropy_model

log = logging.getLogger(__name__)


def train(*overrides: str, callbacks: Sequence[Any] = (), loggers: Sequence[Any] = ()) -> Run:
    """Train as `blt train` would with these arguments. The last phase gets the callbacks and loggers."""
    launch.adopt_slurm_ranks()
    if not logging.getLogger("blt").hasHandlers():
        set_up_logging(launch.is_first())
    return run_phases(phases_of(compose("train", overrides)), Additions(tuple(callbacks), tuple(loggers)))


def build(*overrides: str) -> LanguageModel:
    """The model that `blt train` would start from with these arguments, on the CPU."""
    *earlier, config = phases_of(compose("train", [*overrides, "run_dir=unused"]))
    model = new_model(config)
    if is_built_in(config.model):
        model.to_empty(device=CPU)
    assign(model, starting_weights(config, model, CPU))
    return LanguageModel(model, _patcher(config, earlier[0] if earlier else None) if config.patcher else None)


@dataclass(frozen=True)
class _WithUntrainedEntropyModel(DataMaterials):
    stage_one: RunConfig

    def entropy_source(self) -> EntropySource:
        log.warning(
            "Warning: the entropy model is untrained, so the patches mean nothing. "
            "Name a trained one with entropy_model=RUN, or choose a rule such as patcher=space."
        )
        return entropy_source(initialised(self.stage_one.model, self.stage_one.seed))


def _patcher(config: RunConfig, stage_one: RunConfig | None) -> Patcher:
    """The data is read only if the patcher learns from it."""
    if stage_one is None and needs_entropy_model(config):
        config = replace(
            config, entropy_model=config.entropy_model or find_entropy_model(config, build_corpora(config))
        )
    arguments = (
        lambda: [corpus.train for corpus in build_corpora(config).values()],
        config.entropy_model or config.init_from,
        config.trust_code,
        config.calibration_tolerance,
    )
    patcher = new_patcher(
        config, _WithUntrainedEntropyModel(*arguments, stage_one) if stage_one else DataMaterials(*arguments)
    )
    if patcher.config.needs_sample and not config.keeps_patcher:
        live = replace(config, entropies="live")
        fit_patcher(PatchedData(live, mixture_of(config, build_corpora(config)), patcher, CPU))
    return patcher
