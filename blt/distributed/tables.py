"""Hash tables sharded by row over all ranks. Only the rows that a pass touches, and their gradients, move.

The hosts work out which rows those are and tell each other, so that no size is ever read from a device.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from blt.batch import on_host
from blt.distributed.mesh import Mesh, Topology
from blt.distributed.sharding import held_rows, local, rows_of_shard
from blt.nn.hash_embedding import HashEmbedding, ngram_hashes
from blt.nn.layers import is_stock


def shardable(model: nn.Module, topology: Topology) -> list[HashEmbedding]:
    """Tables that a user has changed, hooked or tied are left to be treated as any other weight."""
    uses = Counter(weight for _, weight in model.named_parameters(remove_duplicate=False))
    return [
        module
        for module in model.modules()
        if topology.shards_tables
        and isinstance(module, HashEmbedding)
        and type(module).forward is HashEmbedding.forward
        and module.config.tables
        and module.config.rows >= topology.ranks
        and all(is_stock(table) and uses[table.get_parameter("weight")] == 1 for table in module.hash_tables)
    ]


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


@dataclass(frozen=True)
class Route:
    """Which rows go where in one pass. Its tensors are on the host."""

    places: Tensor  # [tables, n]: where each position's row lies among those that this rank gets
    asked: list[int]  # How many rows this rank gets from each.
    served: list[int]  # How many it sends to each.
    slots: list[Tensor]  # For each table: where its rows lie among those sent,
    rows: list[Tensor]  # and in this rank's shard.


class RowExchange:
    """Looks rows up on the ranks that hold them. All ranks must call it together."""

    def __init__(self, embedding: HashEmbedding, mesh: Mesh) -> None:
        self.embedding, self.mesh = embedding, mesh
        self._touched: dict[int, Tensor] = {}  # The host's copy of each sparse gradient's rows.

    @property
    def weights(self) -> list[Tensor]:
        return list(self.embedding.hash_tables.parameters())

    def __call__(self, recent: Tensor) -> tuple[Tensor, Tensor]:
        """From [n, longest] recent ids: the rows that they touch, and the [n, tables] places among those."""
        route = self.route(recent)
        rows = _MoveRows.apply(self, route, *self.weights)  # type: ignore[no-untyped-call]
        if not len(rows):  # A filler gets zeros, through which its backward pass still serves the others.
            return rows.sum(0, keepdim=True), recent.new_zeros(len(recent), len(route.rows))
        return rows, self._on_device(route.places.T.contiguous())

    def serve_too(self, twin: Any) -> None:
        """`twin` is an embedding whose tables are sharded like this one's."""
        twin.remote_rows = RowExchange(twin, self.mesh)

    def ask_for_nothing(self) -> None:
        self(torch.empty(0, self.embedding.config.longest, dtype=torch.int64))

    def route(self, recent: Tensor) -> Route:
        config, world = self.embedding.config, self.mesh.topology.ranks
        size, hashes = -(-config.rows // world), ngram_hashes(on_host(recent), config)
        # Sorted, these group by the rank that holds the row. A row that recurs is asked for once.
        keys = (hashes // size * config.tables + torch.arange(config.tables)[:, None]) * size + hashes % size
        wanted, places = keys.unique(return_inverse=True)
        asked = torch.bincount(wanted // (config.tables * size), minlength=world)
        served = self._swap(asked, [1] * world, [1] * world).tolist()
        requests = self._swap(wanted, asked.tolist(), served)
        tables = requests // size % config.tables
        slots = [(tables == table).nonzero()[:, 0] for table in range(config.tables)]
        return Route(places, asked.tolist(), served, slots, [requests[each] % size for each in slots])

    def fetch(self, route: Route) -> Tensor:
        shards = [local(weight) for weight in self.weights]
        outgoing = shards[0].new_empty(sum(route.served), shards[0].shape[1])
        for shard, slots, rows in zip(shards, route.slots, route.rows, strict=True):
            outgoing.index_copy_(0, self._on_device(slots), shard.index_select(0, self._on_device(rows)))
        return self._swap(outgoing, route.served, route.asked)

    def send_back(self, route: Route, grads: Tensor) -> None:
        """Adds to each shard's gradient in place. Autograd would make one of the full size for every pass."""
        # Other gradients are averaged over the ranks, so these must be too.
        incoming = self._swap(grads.contiguous(), route.asked, route.served).div_(self.mesh.topology.ranks)
        for index, (table, weight) in enumerate(zip(self.embedding.hash_tables, self.weights, strict=True)):
            if weight.requires_grad:
                add = self._add_sparse if table.sparse else self._add_dense
                add(index, route.rows[index], incoming.index_select(0, self._on_device(route.slots[index])))

    def _add_dense(self, index: int, rows: Tensor, values: Tensor) -> None:
        weight = self.weights[index]
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        local(weight.grad).index_add_(0, self._on_device(rows), values)

    def _add_sparse(self, index: int, rows: Tensor, values: Tensor) -> None:
        """The gradient lists this rank's touched rows, by their place in the whole table."""
        weight = self.weights[index]
        if weight.grad is not None:
            rows, values = torch.cat([self._touched[index], rows]), torch.cat([weight.grad.values(), values])
        self._touched[index], places = rows.unique(return_inverse=True)
        sums = values.new_zeros(len(self._touched[index]), values.shape[1])
        weight.grad = torch.sparse_coo_tensor(
            self._on_device(self._touched[index][None] + held_rows(weight).start),
            sums.index_add_(0, self._on_device(places), values),
            weight.shape,
            check_invariants=False,
            is_coalesced=True,
        )

    def _swap(self, values: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = values.new_empty(sum(received), *values.shape[1:])
        dist.all_to_all_single(result, values, received, sent, self.mesh.table_group)
        return result

    def _on_device(self, indices: Tensor) -> Tensor:
        device = self.mesh.device
        return indices.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else indices


class _MoveRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, exchange: RowExchange, route: Route, *weights: Tensor) -> Tensor:
        ctx.exchange, ctx.route = exchange, route
        return exchange.fetch(route)

    @staticmethod
    def backward(ctx: Any, grads: Tensor) -> tuple[None, ...]:
        ctx.exchange.send_back(ctx.route, grads)
        return (None,) * len(ctx.needs_input_grad)
