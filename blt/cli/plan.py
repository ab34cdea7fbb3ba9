"""`blt plan`: what a training config would take, without allocating any of it."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path

from blt.cli.jobs import single_request
from blt.config.schema import flatten, parse
from blt.errors import require_positive
from blt.io.console import print_table
from blt.io.files import write_json
from blt.plan import plan
from blt.training.entropy_model import planned_entropy_flops
from blt.training.memory import Device, Network
from blt.training.resolve import stages_of


@dataclass(frozen=True)
class PlanConfig:
    nodes: int
    flops_per_second: float | None
    bytes_per_second: float | None
    gpu: Device
    network: Network
    output: Path | None

    def __post_init__(self) -> None:
        require_positive(self, "nodes", "flops_per_second", "bytes_per_second")


def main(arguments: Sequence[str]) -> None:
    request = single_request("plan", arguments)
    values = request.values
    own = parse(PlanConfig, {field.name: values.pop(field.name) for field in fields(PlanConfig)})
    values["run_dir"] = "unused"
    *earlier, config = stages_of(request, also_used=["entropy.model"])
    config = replace(config, entropy_model=None) if earlier else config  # It does not exist yet.
    result = plan(
        config,
        planned_entropy_flops(config, values.get("entropy", {}).get("model")),
        own.nodes,
        own.flops_per_second,
        own.bytes_per_second,
        own.gpu,
        own.network,
        earlier[0] if earlier else None,
    )
    rows = [(key.replace(".", ": ").replace("_", " "), value) for key, value in flatten(result)]
    print_table((f"stage={config.stage}", ""), rows)
    if own.output:
        write_json(own.output, result)
