"""`blt plan`: what a training config would take, without allocating any of it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from blt.cli.composing import compose
from blt.cli.console import print_table
from blt.cli.stages import stages_of
from blt.errors import require_positive
from blt.files import write_json
from blt.formats.opening import open_model
from blt.models.kinds import MODEL_KINDS
from blt.patching.entropy import EntropyConfig, EntropyPatcher
from blt.schema import flatten, parse, parse_kind
from blt.training.config import RunConfig
from blt.training.planning import plan


@dataclass(frozen=True)
class PlanConfig:
    nodes: int
    flops_per_second: float | None
    bytes_per_second: float | None
    output: Path | None

    def __post_init__(self) -> None:
        require_positive(self, "nodes", "flops_per_second", "bytes_per_second")


def main(arguments: Sequence[str]) -> None:
    values = compose("plan", arguments)
    own = parse(PlanConfig, {field.name: values.pop(field.name) for field in fields(PlanConfig)})
    config = stages_of(values | {"run_dir": "unused"}, arguments)[-1]
    rate = own.flops_per_second or (6e10 if config.trainer.accelerator == "cpu" else 4e14)
    result = plan(config, _entropy_flops(config, values), own.nodes, rate, own.bytes_per_second)
    rows = [(key.replace(".", ": ").replace("_", " "), value) for key, value in flatten(result)]
    print_table((f"stage={config.stage}", ""), rows)
    if own.output:
        write_json(own.output, result)


def _entropy_flops(config: RunConfig, values: dict[str, Any]) -> float:
    """Per byte, of the entropy model that is named, or else of entropy.model."""
    if not isinstance(config.patcher, EntropyConfig):
        return 0.0
    model = parse_kind(MODEL_KINDS, values["entropy"]["model"], "entropy.model")
    if named := values["entropy_model"] or config.init_from:
        stored = open_model(named, config.trust_code)
        if stored.patcher and isinstance(stored.patcher[0], EntropyPatcher):
            return stored.patcher[0].flops_per_byte()
        model = model if stored.patcher else stored.config
    return model.flops_per_byte(1.0) if model.kind == "byte_lm" else 0.0
