"""The text that `eval.py` scores, under names that say whether it was held out."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from blt.cli.model_keys import run_of, training_data
from blt.config.schema import parse
from blt.data.build import Pin, StoreBuilder
from blt.data.config import DataConfig, Paths, Source, label_of, listed
from blt.data.overlap import share_in, without_copies
from blt.data.store import ByteStore
from blt.errors import BLTError, require
from blt.formats.load import open_model
from blt.text.chat import ChatTemplate
from blt.training.run_folder import Run

log = logging.getLogger(__name__)


def named_sets(builder: StoreBuilder, data: DataConfig, paths: Mapping[str, Paths]) -> dict[str, ByteStore]:
    """Each is read with the options of `data`."""
    return {
        name: builder.whole(replace(data, path=path, hub=None, max_bytes=None, sources=None))
        for name, path in paths.items()
    }


class DataSets:
    def __init__(self, builder: StoreBuilder, model: str, trust_code: bool, score_copies: bool) -> None:
        self.builder, self.model, self.trust_code, self.run = builder, model, trust_code, run_of(model)
        self.score_copies = score_copies

    def of_the_run(self) -> dict[str, ByteStore]:
        """What it held out."""
        if (data := training_data(self.model)) is None:
            raise BLTError(
                f"{self.model} is not in a run's folder, so nothing tells what it has held out.\n"
                "Name the text to score with data.path, or tasks with tasks=[…]."
            )
        return self.of(data, True, must_be_the_runs=True)

    def of(self, data: DataConfig, held_out: bool, must_be_the_runs: bool = False) -> dict[str, ByteStore]:
        stores, pins = {}, self.run.pins(data) if self.run else {}
        for name, source in data.named_sources().items():
            place = source.valid_path or source.path or source.hub or "built-in corpus"
            label = name if data.sources else label_of([Path(each).name for each in listed(place)])
            # Any length can be scored, but pairs that training skipped are not its held-out data.
            context = (
                open_model(self.model, self.trust_code).config.context
                if source.drops_long_records and (held_out or not source.label_column)
                else self.builder.context
            )
            builder = replace(self.builder, context=context)
            if not (held_out or source.valid_path):
                stores[label] = builder.whole(source)
                continue
            store, is_the_runs = self._validation(builder, source, pins.get(name, Pin()))
            require(
                is_the_runs or not must_be_the_runs,
                f"The data is not the run's: {label_of(source.valid_path) or source.label} has changed since, so the "
                "model may have been trained on what would now be held out.\n"
                "Restore it, or name the text to score with data.path.",
            )
            if is_the_runs and not self.score_copies:
                store = self._without_copies(builder, store, label)
            stores[f"{label} (held out)" if is_the_runs else f"{label} (validation part)"] = store
        return stores

    def _without_copies(self, builder: StoreBuilder, store: ByteStore, label: str) -> ByteStore:
        """As the run has scored it. Earlier releases scored copies too, so theirs are looked for now."""
        assert self.run is not None
        copies, data = self.run.copies_in(store), training_data(self.model)
        if copies and data and self.run.scored_copies:
            pins = self.run.pins(data)
            corpora = {name: builder.corpus(each, pins[name]) for name, each in data.named_sources().items()}
            anew = {name: replace(corpus, pin=Pin()) for name, corpus in corpora.items()}
            found = without_copies(anew, data, builder.cache_dir).values()
            return next((each.scored for each in found if each.valid.digest == store.digest), store)
        if copies and copies.kept:
            log.info(
                f"{label}: {copies.share:.1%} is also in the training data, and is left out of the score."
            )
        return copies.left_of(store) if copies else store

    def _validation(self, builder: StoreBuilder, source: Source, pin: Pin) -> tuple[ByteStore, bool]:
        """And whether it is what the run held out."""
        digests = [each["valid"] for each in self.run.record["sources"]] if self.run else []
        if all(digests):
            store = builder.validation(source, pin)
            return store, store.digest in digests
        # The first release recorded only the content of the training data, and the name of the other.
        assert self.run is not None
        if source.names_validation:
            log.warning(
                "Warning: this run recorded only the name of its validation data, so a change would go unnoticed."
            )
            recorded = training_data(self.model)
            names = (
                [(each.valid_path, each.hub) for each in recorded.named_sources().values()]
                if recorded
                else []
            )
            return builder.validation(source, pin), (source.valid_path, source.hub) in names
        corpus = builder.corpus(source, pin)
        return corpus.valid, corpus.train.digest in self.run.training_digests


def shares_trained_on(run: Run, sets: Mapping[str, ByteStore], cache_dir: Path) -> dict[str, float]:
    """For the sets that the user has named, if the run's stores are still in the cache."""
    named = {name: store for name, store in sets.items() if not name.endswith("(held out)")}
    if not named or not (trained := _stored_training_data(run, cache_dir)):
        return {}
    shares = {name: share_in(store, trained, cache_dir) for name, store in named.items()}
    for name, share in shares.items():
        if share:
            log.info(
                f"{name}: {share:.1%} of it is in the model's training data, so its score is not a held-out one."
            )
    return shares


def _stored_training_data(run: Run, cache_dir: Path) -> list[ByteStore]:
    config = run.config_from_here()
    data, template = parse(DataConfig, config["data"], "data"), config["model"].get("chat_template") or {}
    builder = StoreBuilder(cache_dir, config["model"]["context"], chat_template=parse(ChatTemplate, template))
    pins = run.pins(data)
    sources = [(pins[name].applied_to(each), pins[name]) for name, each in data.named_sources().items()]
    try:
        if not all(builder.is_built(source) for source, _ in sources):
            return []
        stores = [builder.corpus(source, pin).train for source, pin in sources]
    except BLTError:  # The files have moved or changed.
        return []
    return [store for store in stores if store.digest in run.training_digests]
