"""How long a step takes, and what bounds that."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from blt.training.planning.job import Device, Job, Network
from blt.training.planning.traffic import Flow


@dataclass(frozen=True)
class StepTime:
    seconds: float
    bound_by: str


def step_time(job: Job, flows: Sequence[Flow], device: Device, network: Network) -> StepTime:
    topology, config = job.topology, job.config

    def sending(some: Iterable[Flow]) -> dict[str, float]:
        sizes = [(flow.size * (1 - flow.crossing), flow.size * flow.crossing) for flow in some]
        within, between = (sum(each[side] for each in sizes) for side in (0, 1))
        return {
            "the links within a node": within / topology.ranks / device.link_bytes_per_second,
            "the network between nodes": between / topology.nodes / network.node_bytes_per_second,
        }

    # All wait for the rank with the most rows. Checkpointed layers run forward twice.
    positions = -(-config.rows_per_step // topology.ranks) * config.model.context
    flops = positions * job.training_flops_per_byte
    again = config.trainer.activation_checkpointing * config.model.ask_cost("flops_per_byte", job.patch_size)
    computing = (flops + positions * again) / device.rate(job.in_bf16, job.is_eager_gpu)
    hidden, exposed = (sending(flow for flow in flows if flow.overlaps is each) for each in (True, False))
    needs = {"computing": computing} | sending(flows)
    return StepTime(
        max(computing, *hidden.values()) + max(exposed.values()), max(needs, key=needs.__getitem__)
    )
