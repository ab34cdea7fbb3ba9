"""What ranks send each other in a step, and how long the step then takes. Worked out from shapes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch

from blt.batch import Segments, byte_ids
from blt.distributed.hash_tables import shardable, sharded_weights
from blt.nn.hash_embedding import NgramConfig, ngram_hashes
from blt.training.memory import Device, Job, Network
from blt.training.optimizer import treatment

_SAMPLE_POSITIONS = 2**16


@dataclass(frozen=True)
class Flow:
    what: str
    size: float
    crossing: float  # The share that goes between nodes.
    overlaps: bool  # With computing.


def flows(job: Job, text: bytes) -> list[Flow]:
    """`text` shows how often n-grams recur. Without it, none is taken to."""
    return (
        [*_weights(job), *_gradients(job), *_tables(job, text), *_muon(job)] if job.topology.ranks > 1 else []
    )


def _ring(what: str, size: float, members: int, nodes: int, rings: int, overlaps: bool = True) -> Flow:
    """Each of `rings` passes `size` bytes once around its members, as a gather or a scatter does."""
    return Flow(what, size * (members - 1) * rings, nodes / members * (nodes > 1), overlaps)


def _among_shards(job: Job, what: str, size: float) -> Flow:
    topology = job.topology
    return _ring(what, size, topology.shards, -(-topology.shards // topology.per_node), topology.replicas)


def _among_replicas(job: Job, what: str, size: float, overlaps: bool = True) -> Flow:
    topology = job.topology
    return _ring(what, size / topology.shards, topology.replicas, topology.nodes, topology.shards, overlaps)


def _all_to_all(job: Job, what: str, size: float, members: int) -> Flow:
    """`size` bytes in all, each bound for any of the members, its sender among them."""
    far = max(members - job.topology.per_node, 0)
    return Flow(what, size * (members - 1) / members, far / max(members - 1, 1), overlaps=False)


def _weights(job: Job) -> Iterator[Flow]:
    """FSDP gathers each unit for the forward pass and again for the backward pass, and the rest once, in fp32."""
    others = set(job.model.parameters()) - sharded_weights(job.model, job.topology)
    in_units = {weight for unit in job.model.shard_units() for weight in unit.parameters()}
    size = sum(
        weight.numel() * (2 * job.value_bytes if weight in in_units else weight.element_size())
        for weight in others
    )
    yield _among_shards(job, "weights", size * job.passes)


def _gradients(job: Job) -> Iterator[Flow]:
    others = set(job.model.parameters()) - sharded_weights(job.model, job.topology)
    size = 4 * sum(weight.numel() for weight in others if weight.requires_grad)
    # Gloo scatters a sum by giving every rank all of it.
    times = (job.passes if job.topology.reduces_each_pass else 1) * (2 if job.on_cpu else 1)
    yield _among_shards(job, "gradients", size * times)
    yield _among_replicas(job, "gradients", 2 * size)


def _tables(job: Job, text: bytes) -> Iterator[Flow]:
    for embedding in shardable(job.model, job.topology):
        rows = job.config.bytes_per_step * _distinct_rows(job, embedding.config, text)
        journeys = 1 + any(weight.requires_grad for weight in embedding.hash_tables.parameters())
        row_bytes = embedding.width * next(embedding.hash_tables.parameters()).element_size()
        yield _all_to_all(job, "tables", rows * (8 + row_bytes * journeys), job.topology.ranks)


def _distinct_rows(job: Job, ngrams: NgramConfig, text: bytes) -> float:
    """That a pass asks for, per position."""
    context, rows = job.config.model.context, job.rows_per_pass
    if len(text) <= context:
        return ngrams.tables * min(ngrams.rows / (rows * context), 1)
    # Past this size the count is a little too high, since a longer pass repeats more.
    rows, random = min(rows, max(4 * _SAMPLE_POSITIONS // context, 1)), np.random.default_rng(0)

    def count() -> int:
        starts = random.integers(len(text) - context, size=rows)
        ids = torch.from_numpy(byte_ids(b"".join(text[start : start + context] for start in starts)))
        recent = Segments.of([context] * rows).recent(ids, ngrams.longest)
        return sum(len(hashes.unique()) for hashes in ngram_hashes(recent, ngrams))

    return fmean(count() for _ in range(min(-(-_SAMPLE_POSITIONS // (rows * context)), 32))) / (
        rows * context
    )


def _muon(job: Job) -> Iterator[Flow]:
    """Each matrix goes to the one rank that orthogonalises it, and back, and then to the other replicas."""
    size = 4 * sum(
        weight.numel()
        for name, weight in job.model.named_parameters()
        if weight.requires_grad and treatment(job.model, name, job.config.optimizer)[0] == "muon"
    )
    yield _all_to_all(job, "muon", 2 * size, job.topology.shards)
    yield _among_replicas(job, "muon", size, overlaps=False)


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
    again = config.trainer.activation_checkpointing * config.model.flops_per_byte(job.patch_size)
    computing = (flops + positions * again) / device.rate(job.in_bf16, job.is_eager_gpu)
    hidden, exposed = (sending(flow for flow in flows if flow.overlaps is each) for each in (True, False))
    needs = {"computing": computing} | sending(flows)
    return StepTime(
        max(computing, *hidden.values()) + max(exposed.values()), max(needs, key=needs.__getitem__)
    )
