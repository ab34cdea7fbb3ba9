"""`blt generate`: continues a prompt, and writes the text as it comes."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from blt.batch import to_bytes
from blt.cli.checkpoint import CheckpointConfig
from blt.cli.composing import compose
from blt.errors import require
from blt.reports.legible import printable
from blt.schema import parse


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(CheckpointConfig):
    file: Path | None
    raw: bool
    max_new_bytes: int
    temperature: float
    top_k: int | None
    top_p: float | None
    seed: int | None
    allow_eos: bool
    draft: int


def read_input(text: str | None, file: Path | None, key: str, limit: int = -1) -> bytes:
    """From the argument, the file, or else standard input, byte for byte."""
    require(text is None or file is None, f"Give {key} or file, not both.")
    if file is not None:
        with file.expanduser().open("rb") as stream:
            return stream.read(limit)
    if text is not None:
        return to_bytes(text)
    require(not sys.stdin.isatty(), f'Give {key}="…", file=PATH, or text on standard input.')
    return sys.stdin.buffer.read(limit)


def main(arguments: Sequence[str]) -> None:
    values = compose("generate", arguments, verbatim=("prompt", "stop"))
    text, _ = values.pop("prompt"), values.pop("stop")
    stops = [argument.removeprefix("stop=") for argument in arguments if argument.startswith("stop=")]
    config = parse(GenerateConfig, values)
    prompt = read_input(text, config.file, "prompt")
    lm = config.load(config.model_name())
    keys = ("max_new_bytes", "temperature", "top_k", "top_p", "seed", "allow_eos", "draft")
    options: dict[str, Any] = {key: getattr(config, key) for key in keys} | {"stop": stops}
    if config.raw:
        pieces = lm.stream(prompt, **options)
    else:
        shown = printable if sys.stdout.isatty() else str
        pieces = (
            shown(piece).encode() for piece in lm.stream(prompt.decode(errors="surrogateescape"), **options)
        )
    for piece in pieces:
        sys.stdout.buffer.write(piece)
        sys.stdout.buffer.flush()
    if not config.raw:
        print()
