"""`blt.train` and `blt.build`: the command's keys, from Python."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from blt.compose import compose
from blt.distributed import launch
from blt.distributed.sharding import assign
from blt.errors import BLTError
from blt.inference.language_model import LanguageModel
from blt.io.console import set_up_logging
from blt.models.build import materialise, new_model
from blt.patching.base import Patcher
from blt.training.config import Additions, RunConfig
from blt.training.corpora import build_corpora, mixture_of
from blt.training.entropy_model import NoEntropyModel, find_entropy_model, needs_entropy_model
from blt.training.model import CPU, starting_weights
from blt.training.patcher import PatchedData, RunInputs, fit_patcher, new_patcher
from blt.training.pipeline import run_stages
from blt.training.resolve import stages_of
from blt.training.run_folder import Run


def train(*overrides: str, callbacks: Sequence[Any] = (), loggers: Sequence[Any] = ()) -> Run:
    """Train as `blt train` would with these arguments. The last stage gets the callbacks and loggers."""
    launch.adopt_slurm_ranks()
    if not logging.getLogger("blt").hasHandlers():
        set_up_logging(launch.is_first())
    return run_stages(stages_of(compose("train", overrides)), Additions(tuple(callbacks), tuple(loggers)))


def build(*overrides: str) -> LanguageModel:
    """The model that `blt train` would start from with these arguments, on the CPU."""
    *earlier, config = stages_of(compose("train", [*overrides, "run_dir=unused"]))
    config = replace(config, entropy_model=None) if earlier else config  # No stage 1 is trained here.
    materialise(model := new_model(config.model, config.model_seed), CPU)
    assign(model, starting_weights(config, model, CPU))
    return LanguageModel(model, _patcher(config) if config.patcher else None)


def _patcher(config: RunConfig) -> Patcher:
    """The data is read only if the patcher learns from it."""
    if needs_entropy_model(config) and not config.entropy_model:
        try:
            config = replace(config, entropy_model=find_entropy_model(config, build_corpora(config)))
        except NoEntropyModel:
            raise BLTError(
                "Entropy patches need a trained entropy model, and outputs/ has none for this data.\n"
                'Train one with blt.train("stage=entropy_lm"), name one with entropy_model=RUN, or choose a rule such as '
                "patcher=space."
            ) from None
    inputs = RunInputs(
        lambda: [corpus.train for corpus in build_corpora(config).values()],
        config.entropy_model or config.init_from,
        config.trust_code,
        config.size_tolerance,
        config.init_from,
    )
    patcher = new_patcher(config, inputs)
    if patcher.config.needs_sample and not config.keeps_patcher:
        live = replace(config, entropies="live")
        fit_patcher(PatchedData(live, mixture_of(config, build_corpora(config)), patcher, CPU))
    return patcher
