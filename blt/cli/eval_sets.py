"""The text that `eval.py` scores, under names that say whether it was held out."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from blt.cli.model_keys import run_of, training_data
from blt.data.building import Pin, StoreBuilder
from blt.data.config import DataConfig, Source
from blt.data.overlap import ORDINARY, report_overlap
from blt.data.store import ByteStore
from blt.errors import require
from blt.formats.opening import open_model

log = logging.getLogger(__name__)


def named_sets(builder: StoreBuilder, data: DataConfig, paths: Mapping[str, str]) -> dict[str, ByteStore]:
    """Each is read with the options of `data`."""
    return {
        name: builder.whole(replace(data, path=path, hub=None, max_bytes=None, sources=None))
        for name, path in paths.items()
    }


class DataSets:
    def __init__(self, builder: StoreBuilder, model: str, trust_code: bool) -> None:
        self.builder, self.model, self.trust_code, self.run = builder, model, trust_code, run_of(model)

    def of_the_run(self, default: DataConfig) -> dict[str, ByteStore]:
        """What it held out."""
        if (data := training_data(self.model)) is None:
            log.warning(
                f"Warning: {self.model} is not in a run's folder, so nothing tells what it was trained on. "
                "This scores a part of the built-in corpus; name other text with data.path."
            )
        return self.of(data or default, True, must_be_the_runs=data is not None)

    def of(self, data: DataConfig, held_out: bool, must_be_the_runs: bool = False) -> dict[str, ByteStore]:
        stores, pins = {}, self.run.pins(data) if self.run else {}
        for name, source in data.named_sources().items():
            label = Path(
                name if data.sources else source.valid_path or source.path or source.hub or "built-in corpus"
            ).name
            # Any length can be scored, but pairs that training skipped are not its held-out data.
            context = (
                open_model(self.model, self.trust_code).config.context if source.drops_long_records else None
            )
            builder = replace(self.builder, context=context)
            if not (held_out or source.valid_path):
                stores[label] = builder.whole(source)
                continue
            store, is_the_runs = self._validation(
                builder, source, pins.get(name, Pin()), name if data.sources else None
            )
            require(
                is_the_runs or not must_be_the_runs,
                f"The data is not the run's: {source.valid_path or source.label} has changed since, so the model may "
                "have been trained on what would now be held out.\nRestore it, or name the text to score with data.path.",
            )
            stores[f"{label} (held out)" if is_the_runs else f"{label} (validation part)"] = store
        return stores

    def _validation(
        self, builder: StoreBuilder, source: Source, pin: Pin, name: str | None
    ) -> tuple[ByteStore, bool]:
        """And whether it is what the run held out."""
        record = self.run.record if self.run else {"sources": []}
        if "sources" in record:
            store = builder.validation(source, pin)
            same = [each for each in record["sources"] if each["valid"] == store.digest]
            if same and (same[0]["overlap"] or 0) > ORDINARY:
                report_overlap(same[0]["overlap"], name)
            return store, bool(same)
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
