"""A run's data: its stores, and the rows that it reads from them."""

import os
from collections.abc import Iterator, Mapping, Sequence

from blt.data.building import Corpus, StoreBuilder
from blt.data.rows import Grid, Mixture
from blt.data.store import ByteStore
from blt.training.config import RunConfig

_TOKENIZER_BYTES = 2**25


def build_corpora(config: RunConfig, workers: int | None = 1) -> dict[str, Corpus]:
    """With `workers` None, one process a core builds the missing shards."""
    builder = StoreBuilder(config.cache_dir, config.model.context, workers or os.cpu_count() or 1)
    return {name: builder.corpus(source) for name, source in config.data.named_sources().items()}


def mixture_of(config: RunConfig, corpora: Mapping[str, Corpus]) -> Mixture:
    grids = [Grid(corpus.train, config.model.context, config.seed) for corpus in corpora.values()]
    return Mixture(grids, [corpus.weight for corpus in corpora.values()])


def training_texts(stores: Sequence[ByteStore]) -> Iterator[str]:
    """What a tokenizer is trained on."""
    for store in stores:
        for document in store.sample(_TOKENIZER_BYTES // len(stores), piece=2**14):
            yield bytes(document.data).decode(errors="ignore")
