"""A run's data: its stores, and the rows that it reads from them."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from blt.data.building import Corpus, StoreBuilder
from blt.data.overlap import with_overlaps
from blt.data.rows import Grid, Mixture
from blt.distributed import ranks
from blt.formats.locating import locate, run_folder_of
from blt.models.base import ModelConfig
from blt.training.config import RunConfig
from blt.training.continuing import origin
from blt.training.runs import Run
from blt.training.stage_one import find_entropy_model

log = logging.getLogger(__name__)


def build_corpora(config: RunConfig, workers: int | None = None) -> dict[str, Corpus]:
    """As the run has had them, if it has begun. `workers` is for preparing ahead of a run."""
    builder = StoreBuilder(
        config.cache_dir,
        config.model.context,
        workers or 1,
        bool(workers),
        config.model.template_for_training,
    )
    sources = config.data.named_sources()
    if config.data.sources:
        total = sum(source.weight for source in sources.values())
        shares = (f"{name} ({each.label}) {each.weight / total:.1%}" for name, each in sources.items())
        log.info(f"Sources and their weights: {', '.join(shares)}.")
    pins = _earlier_run(config).pins(config.data)
    return {name: builder.corpus(source, pins[name]) for name, source in sources.items()}


def _earlier_run(config: RunConfig) -> Run:
    run = Run(config.run_dir)
    return origin(config.continue_from, None) if config.continue_from and not run.is_started else run


def with_stage_one(config: RunConfig, corpora: dict[str, Corpus]) -> tuple[RunConfig, dict[str, Corpus]]:
    """Names the entropy model. If version 1 trained that on this data, the same part stays held out."""
    config = replace(config, entropy_model=ranks.on_first(lambda: find_entropy_model(config, corpora)))
    if not config.entropy_model or _earlier_run(config).is_started:
        return config, corpora
    first = Run(run_folder_of(locate(config.entropy_model)))
    trained_on = first.training_digests if first.is_started else set()
    return config, {
        name: earlier if (earlier := each.in_version_1) and earlier.train.digest in trained_on else each
        for name, each in corpora.items()
    }


def with_chat_template(model: ModelConfig, corpora: Mapping[str, Corpus]) -> ModelConfig:
    """A model that reads conversations keeps the template that they were written with."""
    reads_chat = any(corpus.train.is_chat for corpus in corpora.values())
    return replace(model, chat_template=model.template_for_training) if reads_chat else model


def checked_for_overlap(config: RunConfig, corpora: Mapping[str, Corpus]) -> dict[str, Corpus]:
    built = [
        any(each) for each in zip(*ranks.gathered([each.is_new for each in corpora.values()]), strict=True)
    ]
    corpora = {
        name: replace(each, is_new=new) for (name, each), new in zip(corpora.items(), built, strict=True)
    }
    shares = ranks.on_first(
        lambda: [each.overlap for each in with_overlaps(corpora, config.cache_dir).values()]
    )
    return {
        name: replace(each, overlap=share)
        for (name, each), share in zip(corpora.items(), shares, strict=True)
    }


def mixture_of(config: RunConfig, corpora: Mapping[str, Corpus]) -> Mixture:
    grids = [Grid(corpus.train, config.model.context, config.seed) for corpus in corpora.values()]
    return Mixture(grids, [corpus.weight for corpus in corpora.values()])
