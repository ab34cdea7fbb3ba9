"""`blt convert`: a byte model that starts equal to a token model."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from blt.cli.jobs import single_request
from blt.config.schema import parse
from blt.errors import require
from blt.formats.card import lineage
from blt.formats.convert import LocalSizes, converted
from blt.formats.folder import CardFacts, write_model_folder
from blt.formats.load import open_model
from blt.formats.paths import locate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ConvertConfig:
    checkpoint: str
    output: Path
    model: LocalSizes
    seed: int
    trust_code: bool


def main(arguments: Sequence[str]) -> None:
    config = parse(ConvertConfig, single_request("convert", arguments).values)
    output = config.output.expanduser()
    is_free = not output.exists() or (output.is_dir() and not any(output.iterdir()))
    require(is_free, f"{output} exists already. Name a new folder.")
    description, tensors = converted(
        open_model(config.checkpoint, config.trust_code), config.model, config.seed
    )
    facts = CardFacts(hub=lineage(config.checkpoint, locate(config.checkpoint)))
    write_model_folder(output, description, tensors, facts)
    log.info(
        f"The byte model is in {output}. To train it: blt train experiment=convert init_from={output} data.path=…"
    )
