"""A run's data: its stores, and the rows that it reads from them."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

from blt.data.build import Corpus, StoreBuilder
from blt.data.config import DataConfig
from blt.data.labels import MOST_LABELS
from blt.data.overlap import without_copies
from blt.data.records import Findings, listing
from blt.data.rows import Grid, Mixture, Start
from blt.data.store import Copies
from blt.data.transforms import FillInTheMiddle, built
from blt.distributed import ranks
from blt.errors import require
from blt.evaluation.labels import check_labels
from blt.formats.checkpoint import checkpoints_in
from blt.models.base import ModelConfig
from blt.training.config import RunConfig
from blt.training.continue_from import origin
from blt.training.entropy_model import find_entropy_model
from blt.training.run_folder import Run, data_identity

log = logging.getLogger(__name__)


def build_corpora(config: RunConfig, workers: int | None = None) -> dict[str, Corpus]:
    """As the run has had them, if it has begun. `workers` is for preparing ahead of a run."""
    sources, template = config.data.named_sources(), config.model.template_for_training
    builder = StoreBuilder(config.cache_dir, config.model.context, workers or 1, bool(workers), template)
    total, pins = sum(source.weight for source in sources.values()), _earlier_run(config).pins(config.data)
    with _told_once(config):
        if config.data.sources:
            shares = (f"{name} ({each.label}) {each.weight / total:.1%}" for name, each in sources.items())
            log.info(f"Sources and their weights: {', '.join(shares)}.")
        return {name: builder.corpus(source, pins[name]) for name, source in sources.items()}


@contextmanager
def _told_once(config: RunConfig) -> Iterator[None]:
    """Stage 2 logs only warnings about its data if the same command's stage 1 has described that."""
    first, logger = Run(Path(str(config.entropy_model).removesuffix("/model"))), logging.getLogger("blt")
    level, follows = logger.level, first.is_started and not Run(config.run_dir).is_started
    if config.entropy_model and follows and first.record["config"]["overrides"] == list(config.overrides):
        logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def _earlier_run(config: RunConfig) -> Run:
    """The run itself once it has begun. Before that, the one that it continues, or its own stage 1."""
    run, first = Run(config.run_dir), Path(config.entropy_model or "")
    if run.is_started:
        return run
    if config.continue_from:
        return origin(config.continue_from, None)
    return (
        Run(first)
        if config.entropy_model and first.parent == (config.sweep_dir or config.run_dir.parent)
        else run
    )


def with_stage_one(config: RunConfig, corpora: Mapping[str, Corpus]) -> RunConfig:
    """Names the entropy model."""
    return replace(config, entropy_model=ranks.on_first(lambda: find_entropy_model(config, corpora)))


def as_trained_on(model: ModelConfig, data: DataConfig, corpora: Mapping[str, Corpus]) -> ModelConfig:
    """A model keeps the form of its prompts, and the template that its conversations were written with."""
    stores = [corpus.train for corpus in corpora.values()]
    plain = (
        each
        for each, store in zip(data.named_sources().values(), stores, strict=True)
        if not store.keeps_whole
    )
    if any(
        isinstance(each, FillInTheMiddle) and each.share
        for source in plain
        for each in built(source.transforms)
    ):
        model = replace(model, provenance=replace(model.provenance, fills_in_the_middle=True))
    if any(store.is_chat for store in stores):
        provenance = replace(model.provenance, trained_on="conversations")
        return replace(model, chat_template=model.template_for_training, provenance=provenance)
    form: Any = "pairs" if any(store.has_pairs for store in stores) else "text"
    return replace(model, provenance=replace(model.provenance, trained_on=form))


def with_labels_known(config: RunConfig, corpora: Mapping[str, Corpus]) -> RunConfig:
    """A head that has all of the data's labels already keeps its own."""
    head, stores = config.model.task_head, [corpus.train for corpus in corpora.values()]
    if not (head and any(store.label_names for store in stores)):
        return config
    units = {unit for store in stores for unit in store.label_units or {"none"}}
    require(
        len(units) == 1,
        f"All data must be labelled alike, and its labels are for: {', '.join(sorted(units))}.",
    )
    (unit,), names = units, sorted({name for store in stores for name in store.label_names})
    if head.options.get("unit") == unit and {*names} <= {*head.options.get("names", ())}:
        names = head.options["names"]
    else:
        require(
            not config.continue_from,
            f"This data has other labels than {config.continue_from}. Use init_from, which gives it a new head.",
        )
    require(
        1 < len(names) <= MOST_LABELS,
        f"The data must have 2 to {MOST_LABELS:,} different labels, not {len(names):,}.",
    )
    log.info(f"{len(names):,} labels, one for each {unit}: {listing(names[:8])}{', …' * (len(names) > 8)}")
    by_spelling = defaultdict(list)
    for name in (each for each in names if len(each) > 1):
        by_spelling[normalize("NFKC", name).casefold().rstrip(".")].append(name)
    for alike in (each for each in by_spelling.values() if len(each) > 1):
        fact = f"{listing(alike)} would count as different labels. Spell them alike."
        for source in config.data.named_sources().values():
            Findings().doubt(source, "labels", fact)
        log.warning(f"Warning: {fact}")
    for corpus in corpora.values():
        check_labels("the held-out data", corpus.valid, names, unit)
    head = replace(head, options=head.options | {"names": names, "unit": unit})
    return replace(config, model=replace(config.model, task_head=head))


def with_copies_known(config: RunConfig, corpora: Mapping[str, Corpus]) -> dict[str, Corpus]:
    def find() -> list[Copies | None]:
        if checkpoints_in(config.run_dir):
            return [Run(config.run_dir).copies_in(each.valid) for each in corpora.values()]
        with _told_once(config):
            return [each.copies for each in without_copies(corpora, config.data, config.cache_dir).values()]

    found = zip(corpora.items(), ranks.on_first(find), strict=True)
    return {name: replace(corpus, copies=copies) for (name, corpus), copies in found}


def mixture_of(config: RunConfig, corpora: Mapping[str, Corpus]) -> Mixture:
    sources = config.data.named_sources()
    grids = [
        Grid(each.train, config.model.context, config.seed, sources[name].transforms)
        for name, each in corpora.items()
    ]
    run, weights = Run(config.run_dir), [corpus.weight for corpus in corpora.values()]
    is_other_data = not run.is_started or run.record["data"] != data_identity(corpora)
    return Mixture(grids, weights, start=Start() if is_other_data else run.data_start)
