"""Patches in the terminal, and as one self-contained HTML page."""

import io
from html import escape
from itertools import cycle

from matplotlib.figure import Figure
from rich.text import Text

from blt.legible import legible, printable
from blt.reports.figures import COLOURS, save
from blt.reports.views import CorpusView, TextView

_STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 78rem; margin: 2rem auto; padding: 0 1rem }
svg { max-width: 100%; height: auto }
pre { white-space: pre-wrap; overflow-wrap: anywhere; line-height: 1.7 }
td { padding: .2rem 1rem; text-align: right } td:first-child { text-align: left } tr:first-child { font-weight: 600 }
span { unicode-bidi: isolate; margin-right: 1px }
""" + "".join(f".c{index} {{ background: {colour} }}\n" for index, colour in enumerate(COLOURS))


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
