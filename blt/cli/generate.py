"""`blt generate`: continues a prompt, and writes the text as it comes."""

import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import yaml

from blt.batch import to_bytes
from blt.cli.jobs import single_request
from blt.cli.model_keys import ModelKeys
from blt.config.schema import parse
from blt.errors import require
from blt.generation.sampling import Sampling
from blt.io.console import printable

TYPED_OPTIONS = ("stop", "regex", "choices", "json_schema", "suffix")  # Hydra does not read these.


@dataclass(frozen=True, kw_only=True)
class GenerateConfig(ModelKeys):
    file: Path | None
    raw: bool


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


def sampling_options(values: dict[str, Any], arguments: Sequence[str]) -> dict[str, Any]:
    """Takes them out of `values`."""
    del values["stop"]
    if isinstance(typed := values["choices"], str):
        with suppress(yaml.YAMLError):  # This loader leaves 007 and true as they are typed.
            values["choices"] = yaml.load(typed, yaml.BaseLoader)
    options = {field.name: values.pop(field.name) for field in fields(Sampling) if field.name in values}
    parse(Sampling, options)  # So that a mistake is refused before the model is read.
    return options | {"stop": [each.removeprefix("stop=") for each in arguments if each.startswith("stop=")]}


def main(arguments: Sequence[str]) -> None:
    values = single_request("generate", arguments, verbatim=("prompt", *TYPED_OPTIONS)).values
    text, options = values.pop("prompt"), sampling_options(values, arguments)
    config = parse(GenerateConfig, values)
    prompt = read_input(text, config.file, "prompt")
    lm = config.load(config.model_name())
    if config.raw:
        pieces = lm.stream(prompt, **options)
    else:
        shown = printable if sys.stdout.isatty() else str
        pieces = (
            shown(piece).encode() for piece in lm.stream(prompt.decode(errors="surrogateescape"), **options)
        )
    try:
        for piece in pieces:
            sys.stdout.buffer.write(piece)
            sys.stdout.buffer.flush()
    finally:  # Also before an error.
        print(end="\n" * (not config.raw), flush=True)
