"""Draws patches: the paper's Figures 3 and 4, a corpus's patch sizes, the terminal's view and an HTML page."""

import io
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from html import escape
from itertools import accumulate, cycle, pairwise
from pathlib import Path
from typing import IO, Any

from matplotlib import font_manager, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from rich.text import Text

from blt.io.console import legible, printable
from blt.reports.patch_views import CorpusView, TextView

COLOURS = ("#cfe3f7", "#fde3bd", "#d3eed0", "#f3d4e6")
MAX_BYTES = 640
_LINE = 80
_FONT = "DejaVu Sans Mono"
_LONGEST_BAR = 24
_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
svg { max-width: 100%; height: auto }
pre { white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.7 }
td { padding: .2rem 1rem; text-align: right } td:first-child { text-align: left } tr:first-child { font-weight: 600 }
span { unicode-bidi: isolate; margin-right: 1px }
""" + "".join(f".c{index} {{ background: {colour} }}\n" for index, colour in enumerate(COLOURS))


def literal(text: str) -> str:
    """A dollar sign would start mathtext."""
    return text.replace("$", r"\$")


def save(figure: Figure, file: Path | IO[str], form: str) -> None:
    """An SVG keeps its text as text, for the reader's own fonts to draw."""
    metadata = dict.fromkeys(("Creator", "Date", "Format", "Type")) if form == "svg" else None
    with rc_context({"svg.fonttype": "none"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font|Matplotlib currently does not support")
        figure.savefig(file, format=form, dpi=120, metadata=metadata)


def text_figure(view: TextView, for_a_browser: bool = False) -> Figure:
    """The first `MAX_BYTES` bytes, in lines: entropy, the characters of several bytes, and each scheme."""
    shown = replace(view, data=view.data[: MAX_BYTES + 32]).characters()
    characters = [
        each for each in shown if not each[2].isascii() and legible(view.data[each[0] : each[1]]) == each[2]
    ]
    starts = range(0, min(len(view.data), MAX_BYTES), _LINE)
    heights = [1.5] * bool(view.entropies) + [0.3 * (len(view.patches) + bool(characters)) + 0.1]
    figure = Figure((13, (sum(heights) + 0.25) * len(starts)), layout="constrained")
    grid = figure.subplots(len(heights) * len(starts), squeeze=False, height_ratios=heights * len(starts))
    panels = iter(grid[:, 0])
    for start in starts:
        line = range(start, min(start + _LINE, len(view.data)))
        if view.entropies:
            _draw_entropies(next(panels), view, line)
        _draw_patches(axes := next(panels), view, line)
        if characters:
            _draw_characters(axes, [each for each in characters if each[0] in line], for_a_browser)
    if len(view.data) > MAX_BYTES:
        figure.suptitle(f"The first {MAX_BYTES} of {len(view.data):,} bytes")
    return figure


def _frame(axes: Axes, line: range) -> None:
    axes.set_xlim(line.start, line.start + _LINE)
    axes.set_xticks([])
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _draw_entropies(axes: Axes, view: TextView, line: range) -> None:
    assert view.entropies
    assert view.entropy_scheme
    _frame(axes, line)
    for edge in accumulate(map(len, view.patches[view.entropy_scheme]), initial=0):
        if edge in line:
            axes.axvline(edge, color="0.8", linewidth=0.8)
    axes.plot([index + 0.5 for index in line], view.entropies[line.start : line.stop], ".-")
    if view.threshold is not None:
        axes.axhline(view.threshold, color="tab:red", linestyle="--", linewidth=1)
    axes.set_ylim(0, max(view.entropies[:MAX_BYTES]) * 1.08 + 1e-3)
    axes.set_ylabel("entropy (nats)")


def _draw_patches(axes: Axes, view: TextView, line: range) -> None:
    _frame(axes, line)
    axes.spines["left"].set_visible(False)
    axes.set_ylim(len(view.patches) - 0.5, -0.5)
    axes.set_yticks(range(len(view.patches)), [literal(name) for name in view.patches])
    axes.tick_params(length=0)
    for row, patches in enumerate(view.patches.values()):
        for index, (start, stop) in enumerate(pairwise(accumulate(map(len, patches), initial=0))):
            start, stop = max(start, line.start), min(stop, line.stop)
            if start < stop:
                axes.barh(
                    row, stop - start, 0.86, start, color=COLOURS[index % len(COLOURS)], edgecolor="white"
                )
                _draw_bytes(axes, view.data[start:stop], start, row)


def _draw_bytes(axes: Axes, data: bytes, start: int, row: int) -> None:
    """A character spans its bytes. One that is split, or that the font lacks, shows as hexadecimal."""
    style = {"ha": "center", "va": "center", "family": _FONT, "parse_math": False, "in_layout": False}
    for character in data.decode(errors="surrogateescape"):
        encoded = character.encode(errors="surrogateescape")
        label = legible(encoded)
        if len(label) == 1 and ord(label) in _glyphs():
            axes.text(start + len(encoded) / 2, row, label, style, size=10)
        else:
            for offset, byte in enumerate(encoded):
                axes.text(start + offset + 0.5, row, f"{byte:02x}", style, size=6.5)
        start += len(encoded)


def _draw_characters(axes: Axes, characters: list[tuple[int, int, str]], for_a_browser: bool) -> None:
    """Above their bytes, in whichever installed font has them."""
    axes.set_ylim(top=-1.6)
    for start, stop, text in characters:
        stop = min(stop, int(axes.get_xlim()[1]))
        axes.plot([start + 0.2, stop - 0.2], [-0.56, -0.56], color="0.5", linewidth=0.8)
        if font := next(
            (name for name, glyphs in _fonts() if set(map(ord, text)) <= glyphs), _FONT * for_a_browser
        ):
            style: dict[str, Any] = {
                "ha": "center",
                "va": "baseline",
                "parse_math": False,
                "in_layout": False,
            }
            axes.text((start + stop) / 2, -0.8, text, family=[font, "sans-serif"], size=12, **style)


def _fonts() -> Iterator[tuple[str, set[int]]]:
    """Installed fonts and their characters, read only as far as needed."""
    names = {
        font.name
        for font in font_manager.fontManager.ttflist
        if font.weight == 400 and "Last Resort" not in font.name
    }
    for name in sorted(names, key=lambda name: ("DejaVu" not in name, "Sans" not in name, name)):
        yield name, _glyphs(name)


@cache
def _glyphs(font: str = _FONT) -> set[int]:
    return set(
        font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[font]))).get_charmap()
    )


def corpus_figure(view: CorpusView) -> Figure:
    panels = 1 + bool(view.curves) + bool(view.sources)
    figure = Figure((min(5.5 * panels, 13), 3.6), layout="constrained")
    sizes, *rest = figure.subplots(1, panels, squeeze=False)[0]
    for index, (name, histogram) in enumerate(view.histograms.items()):
        lengths = [min(length, _LONGEST_BAR) for length in histogram]
        shares = [count / histogram.total() for count in histogram.values()]
        bins = [length + 0.5 for length in range(_LONGEST_BAR + 1)]
        label = literal(f"{name} (mean {view.patch_size(name):.2f})")
        sizes.hist(
            lengths, bins, weights=shares, histtype="step", linewidth=1.6, label=label, color=f"C{index}"
        )
        if view.sources:
            width = 0.8 / len(view.histograms)
            places = [place - 0.4 + (index + 0.5) * width for place in range(len(view.sources))]
            rest[-1].barh(
                places, [each["patch_size"][name] for each in view.sources.values()], width, color=f"C{index}"
            )
            rest[-1].set_yticks(
                range(len(view.sources)), [literal(legible(each.encode())) for each in view.sources]
            )
            rest[-1].set(xlabel="mean patch size (bytes)", ylim=(len(view.sources) - 0.5, -0.5))
        if name in view.curves:
            rest[0].semilogy(*zip(*view.curves[name], strict=True), ".-", color=f"C{index}")
            rest[0].set(xlabel="threshold (nats)", ylabel="mean patch size (bytes)")
    sizes.set(xlabel=f"patch size (bytes; the last bar is {_LONGEST_BAR} or more)", ylabel="share of patches")
    sizes.legend()
    return figure


def _lines(patch: bytes) -> str:
    return "↵\n".join(map(legible, patch.split(b"\n")))


def _heading(name: str, patches: list[bytes]) -> str:
    return f"{printable(name)}: {len(patches):,} patches of {sum(map(len, patches)) / len(patches):.2f} bytes"


def terminal_text(view: TextView, coloured: bool) -> Text:
    """Without colours, a bar marks each boundary."""
    # A boundary may split a character, and its bytes then show in hexadecimal.
    text = Text("" if view.data.isascii() else f"{_lines(view.data)}\n\n")
    for name, patches in view.patches.items():
        text.append(f"{_heading(name, patches)}\n", "bold")
        for patch, colour in zip(patches, cycle(COLOURS)):
            text.append(_lines(patch) + "│" * (not coloured), f"black on {colour}")
        text.append("\n\n")
    return text


def html_page(figure: Figure, view: TextView | CorpusView) -> str:
    drawing = io.StringIO()
    save(figure, drawing, "svg")
    parts = ["<svg" + drawing.getvalue().partition("<svg")[2]]
    if isinstance(view, CorpusView) and view.sources:
        columns, rows = view.source_table()
        cells = [columns, *([name, *(f"{value:.3f}" for value in values)] for name, *values in rows)]
        lines = ("".join(f"<td>{escape(printable(cell))}" for cell in row) for row in cells)
        parts.append(f"<table>{''.join(f'<tr>{line}' for line in lines)}</table>")
    if isinstance(view, TextView) and not view.data.isascii():
        parts.append(f'<h2>The text</h2>\n<pre dir="auto">{escape(_lines(view.data))}</pre>')
    for name, patches in view.patches.items() if isinstance(view, TextView) else ():
        spans = "".join(
            f'<span class="c{index % len(COLOURS)}" title="{len(patch)} bytes">{escape(_lines(patch))}</span>'
            for index, patch in enumerate(patches)
        )
        parts.append(f"<h2>{escape(_heading(name, patches))}</h2>\n<pre>{spans}</pre>")
    head = f'<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n<title>Patches</title>\n<style>{_STYLE}</style>'
    return "\n".join([head, "<h1>Patches</h1>", *parts, "</html>\n"])
