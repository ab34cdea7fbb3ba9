"""A run's data: its stores, and the rows that it reads from them."""

import logging
import os
from collections.abc import Mapping

from blt.data.building import Corpus, StoreBuilder
from blt.data.rows import Grid, Mixture
from blt.training.config import RunConfig

log = logging.getLogger(__name__)


def build_corpora(config: RunConfig, workers: int | None = 1) -> dict[str, Corpus]:
    """With `workers` None, one process per core builds the missing shards."""
    builder = StoreBuilder(config.cache_dir, config.model.context, workers or os.cpu_count() or 1)
    sources = config.data.named_sources()
    if config.data.sources:
        total = sum(source.weight for source in sources.values())
        shares = (f"{name} ({each.label}) {each.weight / total:.1%}" for name, each in sources.items())
        log.info(f"Sources and their weights: {', '.join(shares)}.")
    return {name: builder.corpus(source) for name, source in sources.items()}


def mixture_of(config: RunConfig, corpora: Mapping[str, Corpus]) -> Mixture:
    grids = [Grid(corpus.train, config.model.context, config.seed) for corpus in corpora.values()]
    return Mixture(grids, [corpus.weight for corpus in corpora.values()])
