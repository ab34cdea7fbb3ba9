"""`blt patch`: where the boundaries fall in a text, or how large patches are over a corpus."""

import json
import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rich.console import Console

from blt.batch import Batch
from blt.cli.generate import read_input
from blt.cli.jobs import single_request
from blt.cli.model_keys import ModelKeys, training_data
from blt.compose import compose
from blt.config.schema import parse
from blt.data.build import StoreBuilder
from blt.data.config import DataConfig
from blt.data.rows import Grid, Mixture
from blt.data.store import ByteStore
from blt.documents import Document
from blt.errors import require, require_positive
from blt.evaluation.bits_per_byte import score
from blt.formats.load import open_model
from blt.inference.placement import usable_device
from blt.io.console import print_table
from blt.io.files import atomic_file
from blt.patching.kinds import parse_patcher
from blt.reports.patch_figures import corpus_figure, html_page, save, terminal_text, text_figure
from blt.reports.patch_views import CorpusView, Scheme, TextView
from blt.training.patcher import RunInputs

log = logging.getLogger(__name__)


_CONTEXT_WITHOUT_A_MODEL = 8192
_CALIBRATION_POSITIONS = 2**16
_SUFFIXES = (".png", ".svg", ".html", ".json")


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
        patcher = config.build(RunInputs(self.stores, model, self.config.trust_code, math.inf)).to(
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


@dataclass(frozen=True, kw_only=True)
class PatchConfig(SchemeConfig):
    file: Path | None
    max_bytes: int
    output: Path | None
    json: bool

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "max_bytes")
        require(
            not self.output or self.output.suffix in _SUFFIXES,
            f"output must end in one of {', '.join(_SUFFIXES)}",
        )


def main(arguments: Sequence[str]) -> None:
    values = single_request("patch", arguments, verbatim=("text",)).values
    text = values.pop("text")
    config = parse(PatchConfig, values)
    schemes, data = Schemes(config), config.data
    view: TextView | CorpusView
    if text is None and config.file is None and (data.path or data.hub or data.sources):
        view = _corpus_view(schemes, config)
    else:
        view = TextView.of(_text(text, config), schemes.all())
    _show(view, config.json)
    if config.output:
        _write(view, config.output.expanduser())
        log.info(f"Written to {config.output}")


def _corpus_view(schemes: Schemes, config: PatchConfig) -> CorpusView:
    stores, shown = dict(zip(config.data.named_sources(), schemes.stores(), strict=True)), schemes.all()
    texts = {
        name: [bytes(document.data) for document in store.sample(config.max_bytes // len(stores), 2**13)]
        for name, store in stores.items()
    }
    view = CorpusView.of([text for each in texts.values() for text in each], shown)
    lm = (
        config.load(schemes.model)
        if len(texts) > 1 and any(scheme.name == "model" for scheme in shown)
        else None
    )
    for name, each in texts.items() if len(texts) > 1 else ():
        sizes = {
            scheme.name: sum(map(len, each)) / sum(len(scheme.patches(text)) for text in each)
            for scheme in shown
        }
        result = score(lm, map(Document, each)) if lm else None
        view.sources[name] = {"patch_size": sizes} | (
            {"bpb": result.bpb, "bpc": result.bpc} if result else {}
        )
    return view


def _text(text: str | None, config: PatchConfig) -> bytes:
    data = read_input(text, config.file, "text", limit=config.max_bytes + 1)
    require(data, "The text is empty, so it has no patches.")
    require(
        len(data) <= config.max_bytes,
        f"The text is over max_bytes={config.max_bytes}. Raise that, or use data.path for statistics.",
    )
    return data


def _show(view: TextView | CorpusView, as_json: bool) -> None:
    if as_json:
        print(json.dumps(view.as_json()))
    elif isinstance(view, TextView):
        console = Console(soft_wrap=True)
        console.print(
            terminal_text(view, coloured=bool(console.color_system) and not console.no_color), end=""
        )
    else:
        rows = [
            (name, view.patch_size(name), sizes.total(), max(sizes))
            for name, sizes in view.histograms.items()
        ]
        print_table(("scheme", "patch size", "patches", "longest"), rows)
        if view.sources:
            print_table(*view.source_table())


def _write(view: TextView | CorpusView, output: Path) -> None:
    with atomic_file(output) as draft:
        if output.suffix == ".json":
            draft.write_text(json.dumps(view.as_json()) + "\n", "utf-8")
            return
        figure = (
            text_figure(view, output.suffix != ".png") if isinstance(view, TextView) else corpus_figure(view)
        )
        if output.suffix == ".html":
            draft.write_text(html_page(figure, view), "utf-8")
        else:
            save(figure, draft, output.suffix[1:])
