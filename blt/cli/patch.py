"""`blt patch`: where the boundaries fall in a text, or how large patches are over a corpus."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from blt.batch import Document
from blt.cli.console import print_table
from blt.cli.generate import read_input
from blt.cli.jobs import single_request
from blt.cli.schemes import SchemeConfig, Schemes
from blt.errors import require, require_positive
from blt.evaluation.bits_per_byte import score
from blt.files import atomic_file
from blt.reports.figures import corpus_figure, save, text_figure
from blt.reports.pages import html_page, terminal_text
from blt.reports.views import CorpusView, TextView
from blt.schema import parse

log = logging.getLogger(__name__)

_SUFFIXES = (".png", ".svg", ".html", ".json")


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
