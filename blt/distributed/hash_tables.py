"""Hash tables sharded by row over all ranks. Only the rows that a pass touches, and their gradients, move.

The hosts work out which rows those are, so no size is ever read from a device.
"""

import zlib
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from blt.batch import on_host, to_device
from blt.distributed.launch import Mesh, Topology
from blt.distributed.ranks import Group
from blt.distributed.sharding import held_rows, local, rows_of_shard
from blt.nn.hash_embedding import HashEmbedding, NgramConfig, ngram_hashes
from blt.nn.layers import is_plain_table


def checksum(recent: Tensor) -> int:
    return zlib.crc32(recent.contiguous().numpy().tobytes())


class WantedRows(NamedTuple):
    keys: Tensor  # Each row once, sorted by the rank that holds it, and then by its table.
    places: Tensor  # [n, tables]: where each position's rows lie among those
    checksum: int  # Of the ids that they were found for.

    @classmethod
    def of(cls, recent: Tensor, config: NgramConfig, ranks: int) -> Self:
        size, hashes = -(-config.rows // ranks), ngram_hashes(recent, config).T
        keys = (hashes // size * config.tables + torch.arange(config.tables)) * size + hashes % size
        distinct, places = keys.contiguous().unique(return_inverse=True)
        return cls(distinct, places, checksum(recent))


class Merge(NamedTuple):
    """How a pass's rows join those that a table's sparse gradient has already."""

    earlier: Tensor | None
    rows: Tensor  # All of them, sorted.
    places: Tensor  # Where the earlier ones, and then the pass's, lie among those.

    @classmethod
    def of(cls, earlier: Tensor | None, new: Tensor) -> Self:
        listed = new if earlier is None else torch.cat([earlier, new])
        return cls(earlier, *listed.unique(return_inverse=True))


@dataclass(frozen=True)
class Route:
    """Which rows go where in one pass."""

    places: Tensor  # [n, tables]: where each position's rows lie among those that this rank gets
    checksum: int
    asked: list[int]  # How many rows this rank gets from each.
    served: list[int]  # How many it sends to each.
    slots: list[Tensor]  # For each table: where its rows lie among those sent,
    rows: list[Tensor]  # and in this rank's shard.
    merges: list[Merge] | None = None  # For sparse gradients, if the passes before this one are known.

    @classmethod
    def of(cls, wanted: WantedRows, config: NgramConfig, ranks: int, group: Group) -> Self:
        """All ranks of the group must call this together. With no group, the one rank serves itself."""
        size = -(-config.rows // ranks)
        asked = torch.bincount(wanted.keys // (config.tables * size), minlength=ranks)
        served = swap(asked, [1] * ranks, [1] * ranks, group).tolist()
        requests = swap(wanted.keys, asked.tolist(), served, group)
        tables = requests // size % config.tables
        slots = [(tables == table).nonzero()[:, 0] for table in range(config.tables)]
        rows = [requests[each] % size for each in slots]
        return cls(wanted.places, wanted.checksum, asked.tolist(), served, slots, rows)

    def after(self, previous: "Route | None") -> Self:
        """With its merges, as the pass that follows `previous` in a step, or as the first."""
        earlier = [each.rows for each in previous.merges] if previous and previous.merges else None
        merges = [Merge.of(earlier[table] if earlier else None, rows) for table, rows in enumerate(self.rows)]
        return replace(self, merges=merges)

    def merge(self, table: int, earlier: Tensor | None) -> Merge:
        """The one that was worked out ahead, if the gradient holds the rows that it expected."""
        if self.merges and self.merges[table].earlier is earlier:
            return self.merges[table]
        return Merge.of(earlier, self.rows[table])

    def pin_memory(self) -> Self:
        merges = self.merges and [
            Merge(earlier, rows.pin_memory(), places.pin_memory()) for earlier, rows, places in self.merges
        ]
        slots, rows = ([each.pin_memory() for each in column] for column in (self.slots, self.rows))
        return replace(self, places=self.places.pin_memory(), slots=slots, rows=rows, merges=merges)


def swap(values: Tensor, sent: list[int], received: list[int], group: Group) -> Tensor:
    if group is None:
        return values
    result = values.new_empty(sum(received), *values.shape[1:])
    dist.all_to_all_single(result, values, received, sent, group)
    return result


def with_plain_tables(model: nn.Module) -> list[HashEmbedding]:
    """Tables that are replaced, hooked or tied are left to be treated as any other weight."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    return [
        module
        for module in model.modules()
        if isinstance(module, HashEmbedding)
        and type(module).forward is HashEmbedding.forward
        and module.config.tables
        and all(
            is_plain_table(table) and uses[table.get_parameter("weight")] == 1 for table in module.hash_tables
        )
    ]


def shardable(model: nn.Module, topology: Topology) -> list[HashEmbedding]:
    embeddings = with_plain_tables(model) if topology.shards_tables else []
    return [each for each in embeddings if each.config.rows >= topology.ranks]


def sharded_weights(model: nn.Module, topology: Topology) -> set[nn.Parameter]:
    return {weight for each in shardable(model, topology) for weight in each.hash_tables.parameters()}


def shard_tables(model: nn.Module, mesh: Mesh) -> None:
    for embedding in shardable(model, mesh.topology):
        for table in embedding.hash_tables:
            weight = table.get_parameter("weight")
            part = weight.detach()[rows_of_shard(len(weight), mesh.topology.ranks, dist.get_rank())].clone()
            sharded = DTensor.from_local(
                part, mesh.everyone, [Shard(0)], shape=weight.shape, stride=weight.stride()
            )
            table.weight = nn.Parameter(sharded, weight.requires_grad)
        embedding.remote_rows = RowExchange(embedding, mesh)


def exchanges(model: nn.Module) -> dict[str, "RowExchange"]:
    """By the name of the embedding that each serves."""
    found = {name: getattr(module, "remote_rows", None) for name, module in model.named_modules()}
    return {name: each for name, each in found.items() if isinstance(each, RowExchange)}


def table_rows(model: nn.Module) -> dict[str, slice]:
    """By weight, the rows that this rank holds of each sharded table."""
    return {
        name: held_rows(weight)
        for prefix, exchange in exchanges(model).items()
        for name, weight in exchange.embedding.hash_tables.named_parameters(f"{prefix}.hash_tables")
    }


class RowExchange:
    """Looks rows up on the ranks that hold them. All ranks must call it together."""

    def __init__(self, embedding: HashEmbedding, mesh: Mesh | None = None) -> None:
        """With no mesh, the tables are whole."""
        self.embedding, self.mesh = embedding, mesh
        self.ranks = mesh.topology.ranks if mesh else 1
        self._touched: dict[int, Tensor] = {}  # The host's copy of each sparse gradient's rows.

    @property
    def weights(self) -> list[Tensor]:
        return list(self.embedding.hash_tables.parameters())

    @property
    def group(self) -> dist.ProcessGroup | None:
        return self.mesh.table_group if self.mesh else None

    def __call__(self, recent: Tensor) -> tuple[Tensor, Tensor]:
        """From [n, longest] recent ids: the rows that they touch, and the [n, tables] places among those."""
        config = self.embedding.config
        wanted = WantedRows.of(on_host(recent), config, self.ranks)
        return self.along(Route.of(wanted, config, self.ranks, self.group), recent)

    def along(self, route: Route, recent: Tensor) -> tuple[Tensor, Tensor]:
        """The same, by a route that was found ahead."""
        rows = _MoveRows.apply(self, route, *self.weights)  # type: ignore[no-untyped-call]
        if not len(rows):  # A filler gets zeros, through which its backward pass still serves the others.
            return rows.sum(0, keepdim=True), recent.new_zeros(len(recent), len(route.rows))
        return rows, to_device(route.places, rows.device)

    def serve_too(self, twin: Any) -> None:
        """`twin` is an embedding whose tables are sharded like this one's."""
        twin.remote_rows = RowExchange(twin, self.mesh)

    def ask_for_nothing(self) -> None:
        self(torch.empty(0, self.embedding.config.longest, dtype=torch.int64))

    def fetch(self, route: Route) -> Tensor:
        shards = [local(weight) for weight in self.weights]
        outgoing, device = shards[0].new_empty(sum(route.served), shards[0].shape[1]), shards[0].device
        for shard, slots, rows in zip(shards, route.slots, route.rows, strict=True):
            outgoing.index_copy_(0, to_device(slots, device), shard.index_select(0, to_device(rows, device)))
        return swap(outgoing, route.served, route.asked, self.group)

    def send_back(self, route: Route, grads: Tensor) -> None:
        """Adds to each shard's gradient in place. Autograd would make one of the full size for every pass."""
        # Other gradients are averaged over the ranks, so these must be too.
        incoming = swap(grads.contiguous(), route.asked, route.served, self.group).div_(self.ranks)
        for index, (table, weight) in enumerate(zip(self.embedding.hash_tables, self.weights, strict=True)):
            if weight.requires_grad:
                add = self._add_sparse if table.sparse else self._add_dense
                add(index, route, incoming.index_select(0, to_device(route.slots[index], grads.device)))

    def _add_dense(self, index: int, route: Route, values: Tensor) -> None:
        weight = self.weights[index]
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        local(weight.grad).index_add_(0, to_device(route.rows[index], values.device), values)

    def _add_sparse(self, index: int, route: Route, values: Tensor) -> None:
        """The gradient lists this rank's touched rows, by their place in the whole table."""
        weight, earlier = self.weights[index], None
        if weight.grad is not None:
            earlier, values = self._touched[index], torch.cat([weight.grad.values(), values])
        _, rows, places = route.merge(index, earlier)
        self._touched[index], sums = rows, values.new_zeros(len(rows), values.shape[1])
        weight.grad = torch.sparse_coo_tensor(
            to_device(rows, values.device)[None] + held_rows(weight).start,
            sums.index_add_(0, to_device(places, values.device), values),
            weight.shape,
            check_invariants=False,
            is_coalesced=True,
        )


class _MoveRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: RowExchange, route: Route, *weights: Tensor) -> Tensor:
        ctx.exchange, ctx.route = exchange, route
        return exchange.fetch(route)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[None, ...]:
        ctx.exchange.send_back(ctx.route, grads)
        return (None,) * len(ctx.needs_input_grad)
